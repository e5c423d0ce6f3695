"""The matrix rules on one matrix in NumPy's float64, written without sgdx's shortcuts."""

import itertools

import numpy as np

POLAR_EXPRESS = np.array(
    [
        [8.237312490496, -23.157747414558, 16.680568411446],
        [4.082441999065, -2.893047735333, 0.525284925698],
        [3.926347992255, -2.854746803477, 0.531802242289],
        [3.298218713309, -2.424541981027, 0.486320083588],
        [2.297036943455, -1.636625581259, 0.400262845595],
    ]
)


def polar_express(x):
    """The iteration as what it does to each singular value."""
    u, sigma, vh = np.linalg.svd(x, full_matrices=False)
    sigma = sigma / (1.01 * np.sqrt(np.sum(sigma**2)))
    for a, b, c in POLAR_EXPRESS:
        sigma = a * sigma + b * sigma**3 + c * sigma**5
    return (u * sigma) @ vh


def _with_rates(grads, rates):
    grads = list(grads)
    return zip(grads, np.broadcast_to(rates, len(grads)), strict=True)


def muon(w, grads, rates, momentum=0.9, nesterov=True, weight_decay=0.1, polar=polar_express):
    m = 0
    for g, lr in _with_rates(grads, rates):
        m = momentum * m + (1 - momentum) * g
        x = momentum * m + (1 - momentum) * g if nesterov else m
        w = (1 - lr * weight_decay) * w - lr * 0.2 * max(w.shape) ** 0.5 * polar(x)
    return w


def normuon(w, grads, rates, beta=0.95, **options):
    v = np.zeros(w.shape[1])

    def polar(x):
        o = polar_express(x)
        v[:] = beta * v + (1 - beta) * np.mean(abs(o) ** 2, axis=0)
        step = o / (np.sqrt(v) + 1e-10)
        return step * np.linalg.norm(o) / np.linalg.norm(step)

    return muon(w, grads, rates, polar=polar, **options)


def inverse_fourth_root(covariance):
    values, vectors = np.linalg.eigh(covariance / np.linalg.norm(covariance))
    return (vectors * (values + 1e-4) ** -0.25) @ vectors.conj().T


def mousse(w, grads, rates, beta=0.95, every=20, longest=10_000, **options):
    """The roots are exact, so they differ from sgdx's by about 0.1%."""
    covariances, roots, count = [0, 0], [np.eye(n) for n in w.shape], itertools.count(1)

    def polar(x):
        (a, b), t = roots, next(count)
        is_due = t in (1, 2, 4, 8, 16) or t % every == 0
        for axis, outer in enumerate([x @ b @ b @ x.conj().T, x.conj().T @ a @ a @ x]):
            covariances[axis] = beta * covariances[axis] + (1 - beta) * outer / np.trace(outer)
            if is_due and w.shape[axis] <= longest:
                roots[axis] = inverse_fourth_root(covariances[axis])
        o = polar_express(a @ x @ b)
        return a @ o @ b * np.linalg.norm(o) / np.linalg.norm(a @ o @ b)

    return muon(w, grads, rates, polar=polar, **options)


def soap(w, grads, rates, eps, every=10, nesterov=True, longest=10_000, weight_decay=0.1):
    """Holds the momentum unrotated, so that it never has to be carried into a new basis."""
    b1, b2, beta = 0.9, 0.99, 0.9
    m, v = 0, np.zeros(w.shape)
    covariances, bases = [0, 0], [np.eye(n) for n in w.shape]
    for t, (g, lr) in enumerate(_with_rates(grads, rates), start=1):
        is_due = t > 1 and (t <= 10 or t % every == 0)
        for axis, x in enumerate([g, g.conj().T]):
            if is_due and w.shape[axis] <= longest:
                s, q = covariances[axis], bases[axis]
                order = np.argsort(-np.diag(q.conj().T @ s @ q).real, kind="stable")
                bases[axis], v = np.linalg.qr(s @ q[:, order])[0], v.take(order, axis)
            covariances[axis] = beta * covariances[axis] + (1 - beta) * x @ x.conj().T
        a, b = bases
        if is_due:
            v = np.maximum(v, abs(a.conj().T @ m @ b / (1 - b1**t)) ** 2 * (1 - b2**t))
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * abs(a.conj().T @ g @ b) ** 2
        ahead = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        mean = a.conj().T @ (ahead if nesterov else m / (1 - b1**t)) @ b
        step = a @ (mean / (np.sqrt(v / (1 - b2**t)) + eps)) @ b.conj().T
        step *= min(1, 1.4 * step.size**0.5 / np.linalg.norm(step))
        w = (1 - lr * weight_decay) * w - lr * step
    return w


def authors_soap(rate, b1=0.95, b2=0.95, eps=1e-8, every=10):
    """SOAP as Vyas et al. (2024) give it, without decay: `step(w, g)` for one matrix."""
    covariances, bases, m, v, t = [0, 0], None, 0, 0, 0

    def step(w, g):
        nonlocal bases, m, v, t
        if bases is not None:
            t, (a, b) = t + 1, bases
            m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * (a.T @ g @ b) ** 2
            size = rate * np.sqrt(1 - b2**t) / (1 - b1**t)
            w = w - size * a @ (a.T @ m @ b / (np.sqrt(v) + eps)) @ b.T
        for axis, x in enumerate([g, g.T]):
            covariances[axis] = b2 * covariances[axis] + (1 - b2) * x @ x.T
        if bases is None:
            bases = [np.linalg.eigh(s)[1][:, ::-1] for s in covariances]
        elif t % every == 0:
            for axis, (s, q) in enumerate(zip(covariances, bases, strict=True)):
                order = np.argsort(-np.diag(q.T @ s @ q))
                bases[axis], v = np.linalg.qr(s @ q[:, order])[0], v.take(order, axis)
        return w

    return step

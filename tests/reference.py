"""The rules as their papers state them, in NumPy's float64, sharing nothing with sgdx."""

import numpy as np

DEFAULTS = {
    "sgd": {},
    "momentum": {"momentum": 0.9},
    "nesterov": {"momentum": 0.9},
    "adagrad": {"eps": 1e-8},
    "adadelta": {"rho": 0.9, "eps": 1e-6},
    "rmsprop": {"decay": 0.9, "eps": 1e-8},
    "adam": {"b1": 0.9, "b2": 0.999, "eps": 1e-8},
    "adamax": {"b1": 0.9, "b2": 0.999, "eps": 1e-8},
    "nadam": {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "schedule_decay": 0.004},
    "amsgrad": {"b1": 0.9, "b2": 0.999, "eps": 1e-8},
    "radam": {"b1": 0.9, "b2": 0.999, "eps": 1e-8},
    "lion": {"b1": 0.9, "b2": 0.99},
}


def descend(rule, gradient, theta, steps, learning_rate, weight_decay=0.0, **given):
    """θ after `steps` steps. `gradient(point, n)` is asked at Nesterov's look-ahead point."""
    settings = DEFAULTS[rule] | given | {"eta": learning_rate, "decay_rate": weight_decay}

    def at(n):
        return {k: float(x(n)) if callable(x) else x for k, x in settings.items()}

    def mu(n):
        return at(n)["b1"] * (1 - 0.5 * 0.96 ** (at(n)["schedule_decay"] * (n + 1)))

    theta = np.asarray(theta, np.result_type(theta, np.float64))
    m = v = extra = 0.0
    product_1 = product_2 = 1.0
    for n in range(steps):
        h = at(n)
        eta, eps = h["eta"], h.get("eps")
        point = theta - h["momentum"] * v if rule == "nesterov" else theta
        g = gradient(point, n)
        g2 = np.abs(g) ** 2
        if rule == "sgd":
            step = -eta * g
        elif rule in ("momentum", "nesterov"):
            v = h["momentum"] * v + eta * g
            step = -v
        elif rule == "adagrad":
            v = v + g2
            step = -eta * g / np.sqrt(v + eps)
        elif rule == "adadelta":
            v = h["rho"] * v + (1 - h["rho"]) * g2
            delta = -g * np.sqrt(extra + eps) / np.sqrt(v + eps)
            extra = h["rho"] * extra + (1 - h["rho"]) * np.abs(delta) ** 2
            step = eta * delta
        elif rule == "rmsprop":
            v = h["decay"] * v + (1 - h["decay"]) * g2
            step = -eta * g / np.sqrt(v + eps)
        elif rule == "lion":
            step = -eta * np.sign(h["b1"] * m + (1 - h["b1"]) * g)
            m = h["b2"] * m + (1 - h["b2"]) * g
        else:
            b1, b2 = mu(n) if rule == "nadam" else h["b1"], h["b2"]
            product_1, product_2 = product_1 * b1, product_2 * b2
            m = b1 * m + (1 - b1) * g
            v = np.maximum(b2 * v, np.abs(g)) if rule == "adamax" else b2 * v + (1 - b2) * g2
            top, v_hat = m / (1 - product_1), v / (1 - product_2)
            if rule == "nadam":
                top = (1 - b1) * g / (1 - product_1) + mu(n + 1) * m / (1 - product_1 * mu(n + 1))
            if rule == "amsgrad":
                v_hat = extra = np.maximum(extra, v_hat)
            step = -eta * top / ((v if rule == "adamax" else np.sqrt(v_hat)) + eps)
            if rule == "radam":
                far = 2 / (1 - b2) - 1
                now = far - 2 * (n + 1) * product_2 / (1 - product_2)
                r2 = (now - 4) * (now - 2) * far / ((far - 4) * (far - 2) * now)
                step = step * np.sqrt(r2) if now >= 5 else -eta * top
        theta = theta + step - eta * h["decay_rate"] * point
    return theta

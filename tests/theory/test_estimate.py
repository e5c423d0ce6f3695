import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from sgdx import theory
from sgdx.theory import flat_loss

pytestmark = pytest.mark.usefixtures("quick_compilation")

RNG = np.random.default_rng(0)
# More than two chunks, and a short one.
X = (RNG.normal(size=(2500, 30)) * np.geomspace(1, 0.02, 30)).astype(np.float32)
Y = (X @ RNG.normal(size=30) + RNG.normal(size=2500)).astype(np.float32)
ZERO = np.zeros(30, np.float32)


def squares(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2) / 2


def variance(gradients):
    return gradients.var(0).sum()


@pytest.fixture
def found():
    return theory.estimate(squares, ZERO, (X, Y), key=jax.random.key(0))


def test_curvature_matches_the_exact_eigenvalues(found):
    exact = np.linalg.eigvalsh(X.T.astype(float) @ X / len(X))
    assert_allclose([found.c, found.L], exact[[0, -1]], rtol=0.005)
    assert found.converged and not found.negative_curvature
    assert "Local estimates from 2500 examples" in str(found)
    assert "not converged" not in str(found)


def test_noise_matches_the_per_example_gradients(found):
    values, vectors = np.linalg.eigh(X.T @ X / len(X))
    growth = variance(X * (X @ vectors[:, -1:])) / values[-1] ** 2
    assert_allclose(found.M_V, growth, rtol=0.01)
    gradients = -X * Y[:, None]
    assert_allclose(found.M + found.M_V * np.sum(gradients.mean(0) ** 2), variance(gradients), 1e-3)
    residuals = X @ np.linalg.lstsq(X, Y)[0] - Y
    assert_allclose(found.ahead.M, variance(X * residuals[:, None]), rtol=0.02)
    assert_allclose(found.decrease, np.mean(Y**2 - residuals**2) / 2, rtol=0.01)


def test_an_estimate_is_constants_under_jit(found):
    assert_allclose(jax.jit(theory.max_step)(found), theory.max_step(found), rtol=1e-6)


def test_purely_multiplicative_noise_has_no_floor():
    scales = np.array([1, 3], np.float32)
    found = theory.estimate(lambda w, a: a.mean() * w**2 / 2, 5.0, scales, key=0)
    assert_allclose([found.L, found.c, found.M, found.M_V], [2, 2, 0, 0.25], atol=1e-4)


def test_an_unfinished_search_says_so():
    found = theory.estimate(squares, ZERO, (X, Y), key=0, iterations=3)
    assert not found.converged
    assert "c has not converged" in str(found) and "L has not converged" in str(found)


def test_a_singular_hessian_is_flat_and_not_negative():
    x = np.c_[X[:, :15], X[:, :15]]
    found = theory.estimate(squares, ZERO, (x, Y), key=1)
    assert found.c == 0 and found.converged


def test_a_sample_of_a_net_with_16_bit_integer_and_static_leaves():
    def loss(params, batch):
        hidden = params["activation"](batch["x"][:, params["columns"]] @ params["in"])
        return jnp.mean((hidden @ params["out"] - batch["y"]) ** 2)

    def as_params(flat):
        layers = {"in": flat[:6].reshape(3, 2), "out": flat[6:]}
        return layers | {"activation": jnp.tanh, "columns": np.array([0, 2, 1]), "unused": None}

    flat = (np.arange(8, dtype=np.float32) - 3) / 16  # exact in bfloat16
    data = {"x": np.tile(X[:1, :3], (50, 1)).astype(np.float16), "y": np.full(50, 3, np.float16)}
    wide = jax.tree.map(lambda x: x.astype(np.float32), data)
    exact = np.linalg.eigvalsh(jax.jit(jax.hessian(lambda w: loss(as_params(w), wide)))(flat))
    found = theory.estimate(loss, as_params(flat.astype(jnp.bfloat16)), data, key=0, examples=10)
    assert_allclose([found.c, found.L], [exact[0], np.abs(exact).max()], rtol=1e-3)
    assert found.negative_curvature and found.ahead is None and found.examples == 10
    assert "curvature is negative" in str(found) and "a sample" in str(found)


def test_compiled_code_neither_holds_the_data_nor_grows_with_it():
    problem = flat_loss.FlatLoss(squares, ZERO, None, jax.random.key(0))

    def working_memory(count):
        # Shapes alone are enough to compile only if the data is an argument.
        data = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(count, 30), (count,)]]
        lowered = flat_loss._variances.lower(problem._loss, data, *[ZERO] * 4)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert working_memory(2**24) == working_memory(2**12)


@pytest.mark.parametrize(
    ("params", "data", "error", "message"),
    [
        (ZERO, (X, Y[:5]), ValueError, "unequal lengths"),
        (ZERO, (X, Y * np.nan), FloatingPointError, "not finite"),
        (ZERO, (X * 0, Y), ValueError, "Hessian is zero"),
        (ZERO.astype(int), (X, Y), TypeError, "no floating-point"),
        (ZERO.astype(np.complex64), (X, Y), TypeError, "complex"),
    ],
)
def test_bad_input_is_explained(params, data, error, message):
    with pytest.raises(error, match=message):
        theory.estimate(squares, params, data, key=0)


@pytest.mark.parametrize("penalty", [0, 1])
def test_a_summed_loss_is_refused(penalty):
    def summed(w, batch):
        return len(batch[1]) * squares(w, batch) + penalty * w @ w

    # Every example's gradient is zero here.
    with pytest.raises(ValueError, match="mean of the examples' losses instead of their sum"):
        theory.estimate(summed, ZERO, (X, 0 * Y), key=0)


def test_noise_under_batch_norm_is_measured_between_random_batches():
    def centred(w, batch, model_state, key=None):
        x, y = batch
        centre = model_state if key is None else x.mean(0)
        return squares(w, (x - centre[None], y)), x.mean(0)

    # Sorted and off centre: one example alone has no gradient, and neighbours are alike.
    x, y = X[np.argsort(Y)] + 5, np.sort(Y)
    found = theory.estimate(centred, ZERO, (x, y), key=0, batch_size=16, model_state=ZERO)
    x = x - x.mean(0)
    assert_allclose(found.L, np.linalg.eigvalsh(x.T @ x / len(x))[-1] * 15 / 16, rtol=0.05)
    gradients = -x * y[:, None]
    whole = found.M + found.M_V * np.sum(gradients.mean(0) ** 2)
    assert_allclose(whole, variance(gradients), rtol=0.2)
    assert found.examples == 2496


def test_dropout_is_not_taken_for_a_sum():
    def rarely_wrong(w, batch, key):
        dropped = jax.random.bernoulli(key, 0.1, batch.shape)
        return jnp.mean(jnp.where(dropped, 1.0, 0.01) * (w - batch) ** 2)

    for seed in range(12):
        found = theory.estimate(rarely_wrong, 0.0, np.ones(1024, np.float32), key=seed)
        assert_allclose(found.L, 2 * (0.1 + 0.9 * 0.01), rtol=0.3)

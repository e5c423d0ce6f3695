import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sgdx
from tests.common import RULES, make, normal, wide

pytestmark = pytest.mark.usefixtures("quick_compilation")

IDS = np.array([[4, 1, 4], [-1, 7, 4], [9, 2**31 - 1, -9]])
TOUCHED = np.isin(np.arange(9), IDS)


def densely(rows):
    inside = (IDS >= 0) & (IDS < 9)
    return jnp.zeros((9, *rows.shape[2:]), rows.dtype).at[IDS[inside]].add(rows[inside])


@pytest.mark.parametrize(
    ("rule", "precision"),
    [(rule, "auto") for rule in RULES] + [("adam", "8bit")],
)
def test_touched_rows_get_the_dense_result_and_the_rest_stay(rule, precision):
    opt = make(rule, state_precision=precision, weight_decay=0.1)
    w = {"wide": normal((9, 4)), "narrow": normal((9, 4), 1, "bfloat16")}
    g = jnp.round(normal((3, 3, 4), 2) * 8)
    state, w = opt.step(dict.fromkeys(w, normal((9, 4), 3)), opt.init(w), w)
    found = opt.step(dict.fromkeys(w, g), state, w, rows=dict.fromkeys(w, jnp.asarray(IDS)))
    dense = opt.step(dict.fromkeys(w, densely(g)), state, w)
    trees = [jax.tree.leaves((opt.moments(s), p)) for s, p in (found, dense, (state, w))]
    for new, wanted, old in zip(*trees, strict=True):
        assert_allclose(wide(new)[TOUCHED], wide(wanted)[TOUCHED], rtol=1e-5)
        assert_array_equal(wide(new)[~TOUCHED], wide(old)[~TOUCHED])


@pytest.mark.parametrize("rule", ["sgd", "adagrad"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gather_rows_trains_like_the_dense_gradient(rule, dtype):
    w = {"table": normal((2**14, 4), dtype=dtype), "bias": normal(4, 1)}
    ids, opt = jnp.array([[5, 9], [5, 16000]]), make(rule, 0.1)

    def loss(embedded, bias):
        return jnp.sum(embedded.astype(float) * jnp.round(4 * bias)[None, None])

    rows = {"table": ids}
    small = jax.grad(lambda p: loss(p["table"], p["bias"]))(sgdx.gather_rows(w, rows))
    dense = jax.grad(lambda p: loss(p["table"][ids], p["bias"]))(w)
    before = np.array(w["table"])
    found = opt.step(small, opt.init(w), w, rows=rows | {"bias": None})
    chex.assert_trees_all_close(found, opt.step(dense, opt.init(w), w), rtol=1e-6)
    assert_array_equal(w["table"], before)


def test_rows_of_a_large_bfloat16_table_under_vmap_and_grad():
    table = jnp.zeros((2**16, 1), jnp.bfloat16)

    def total(rate):
        opt = sgdx.sgd(rate)
        _, new = opt.step(jnp.ones((3, 1)), opt.init(table), table, rows=jnp.array([1, -1, 1]))
        return new.astype(float).sum()

    assert jax.vmap(total)(jnp.array([0.5, 2.0])).tolist() == [-1, -4]
    assert jax.grad(total)(0.5) == -2


@pytest.mark.parametrize(
    ("ids", "wanted"),
    [
        (np.array([2**32 + 1, 2, -(2**32)]), [2]),
        (jnp.array([2**32 - 1, 3], jnp.uint32), [3]),
        (jnp.array([-128, 127], jnp.int8), [127]),
        (np.array([255, 0], np.uint8), [0, 255]),
        (jnp.zeros((0, 2), int), []),
        (7, [7]),
    ],
)
def test_ids_of_any_type_and_shape_change_only_their_rows(ids, wanted):
    opt, table = sgdx.adam(), jnp.zeros(300)
    _, found = opt.step(jnp.ones(np.shape(ids)), opt.init(table), table, rows=ids)
    assert np.flatnonzero(found).tolist() == wanted


def test_the_gradient_of_padding_is_dropped_even_if_it_is_nan():
    opt, table = sgdx.sgd(1.0), jnp.zeros(2)
    _, found = opt.step(jnp.array([1, np.nan]), opt.init(table), table, rows=jnp.array([1, 2]))
    assert found.tolist() == [0, -1]


def test_adam_with_keras_epsilon_matches_torchs_sparse_adam():
    torch = pytest.importorskip("torch")
    table, opt = normal((9, 4)), sgdx.ports.keras.Adam(0.1, epsilon=0.01)
    embedding = torch.nn.Embedding.from_pretrained(torch.tensor(wide(table)), False, sparse=True)
    peer, state = torch.optim.SparseAdam(embedding.parameters(), 0.1, eps=0.01), opt.init(table)
    for seed in range(20):
        ids, g = np.random.default_rng(seed).integers(9, size=5), normal((5, 4), seed)
        state, table = opt.step(g, state, table, rows=ids)
        peer.zero_grad()
        embedding(torch.tensor(ids)).backward(torch.tensor(wide(g)))
        peer.step()
    assert_allclose(table, embedding.weight.detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"tabel": IDS}, "ids at 'tabel', where params has no array"),
        ({"table": [1, 2]}, "ids at 'table/0'"),
        ({"table": IDS * 1.0}, "must be integers"),
        ({"table": IDS[0]}, r"one row per id makes \(3, 2\)"),
    ],
)
def test_bad_rows_are_named(rows, message):
    opt, w = sgdx.adam(), {"table": jnp.zeros((9, 2))}
    with pytest.raises((TypeError, ValueError), match=message):
        opt.step({"table": jnp.ones((3, 3, 2))}, opt.init(w), w, rows=rows)


@pytest.mark.parametrize(
    "opt", [sgdx.adam(), sgdx.scale_by_adam(), optax.chain(optax.clip(1.0), sgdx.adam())]
)
def test_update_refuses_rows(opt):
    w = jnp.zeros((3, 2))
    with pytest.raises(ValueError, match=r"opt\.step only"):
        opt.update(w, opt.init(w), w, rows=jnp.arange(3))


def test_many_duplicates_are_all_summed():
    """Enough ids for XLA to split the work between threads."""
    ids, opt, table = (
        np.random.default_rng(0).integers(50, size=20_000),
        sgdx.sgd(1.0),
        jnp.zeros((50, 64)),
    )
    _, found = opt.step(jnp.ones((len(ids), 64)), opt.init(table), table, rows=ids)
    assert_array_equal(found, -np.bincount(ids)[:, None] * np.ones(64))

"""`row_grad` against `jax.grad`, whose gradient it must equal once its rows are added up."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import sgdx
from tests.common import cpu_mesh, normal, wide

pytestmark = [
    pytest.mark.usefixtures("quick_compilation"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:(flax|equinox)"),
]

PARAMS = {"table": normal((11, 4)), "scale": normal((), 1)}
IDS = np.array([[4, 1, 4], [7, 0, 10]], np.int32)
WILD = np.array([[4, -1, 4], [11, -12, 2**31 - 1]], np.int32)


def assert_matches_dense(loss, params, tables, *args, tolerance=1e-5):
    """Returns the ids, as a list of the tables'."""
    both = sgdx.row_value_and_grad(loss, tables), jax.value_and_grad(loss)
    (value, (grads, rows)), wanted = jax.jit(lambda *x: [f(*x) for f in both])(params, *args)
    assert_allclose(wide(value), wide(wanted[0]), rtol=tolerance)
    all_ids = jax.tree.leaves(rows, is_leaf=lambda x: x is None)
    for g, ids, dense in zip(
        jax.tree.leaves(grads), all_ids, jax.tree.leaves(wanted[1]), strict=True
    ):
        assert g.dtype == dense.dtype
        total = wide(g)
        if ids is not None:
            total, ids = np.zeros_like(wide(dense)), np.asarray(ids)
            assert not wide(g)[ids < 0].any()
            np.add.at(total, ids, wide(g))
        assert_allclose(total, wide(dense), rtol=tolerance, atol=tolerance)
    return [ids.tolist() for ids in jax.tree.leaves(rows)]


def score(x):
    """A scalar with a different gradient at each element."""
    x = jnp.ravel(x).astype(jnp.float32)
    return jnp.sum(jnp.sin(x + jnp.arange(x.size, dtype=x.dtype)))


def loss_of(read):
    return lambda params, ids: params["scale"] * score(read(params["table"], ids))


def recurrent(t, ids):
    def step(h, i):
        return jnp.tanh(h + t[i].sum(axis=0)), t[i[0]] * h

    h, ys = lax.scan(step, t[2], ids, reverse=True)
    return score(h) + score(ys)


def branching(t, ids):
    def one(i):
        return lax.cond(i > 3, lambda: t[i] * t[i - 1], lambda: jnp.cos(t[i]))

    return lax.map(one, ids.ravel())


def handed_back(t, ids):
    rows, same = jax.checkpoint(lambda t: (jnp.sin(t[ids]), t))(t)
    return rows * same[ids + 1]


READS = {
    "index": lambda t, ids: t[ids],
    "take": lambda t, ids: jnp.take(t, ids, axis=0, fill_value=2.0),
    "clip": lambda t, ids: jnp.take(t, ids, axis=0, mode="clip"),
    "wrap": lambda t, ids: jnp.take(t, ids, axis=0, mode="wrap"),
    "unsigned": lambda t, ids: jnp.take(t, ids.astype(jnp.uint32), axis=0, mode="clip"),
    "scalars": lambda t, ids: t[ids[0, 1]] * t[ids[1, 0]],
    "vmap": lambda t, ids: jax.vmap(jax.vmap(lambda i: t[i], out_axes=1))(ids),
    "columns": lambda t, ids: t[ids, 1:3],
    "elements": lambda t, ids: t[ids, ids[::-1] % 6],
    "along axis": lambda t, ids: jnp.take_along_axis(t, ids[:, [0, 1, 2, 0]], 0, fill_value=0),
    "windows": lambda t, ids: jax.vmap(lambda i: lax.dynamic_slice_in_dim(t, i, 3))(ids[1]),
    "static": lambda t, ids: score(t[3]) + score(t[:5]) + score(t[1:9:3, 1::2]),
    "no ids": lambda t, ids: t[ids[:0]],
    "nested jit": lambda t, ids: jax.jit(lambda t: jax.jit(jnp.copy)(t)[ids])(t) * t[ids // 2],
    "chosen by the model": lambda t, ids: t[jnp.argmax(jax.nn.relu(t[ids]), axis=-1)],
    "scan": recurrent,
    "cond": branching,
    "checkpoint": handed_back,
    "whole without a gradient": lambda t, ids: t[ids] @ lax.stop_gradient(t).T,
    "nearest row": lambda t, ids: t[jnp.argmax(t[ids] @ t.T, axis=-1)],
}


@pytest.mark.parametrize("name", READS)
def test_a_lookup_has_the_dense_gradient_with_any_ids(name):
    assert_matches_dense(loss_of(READS[name]), PARAMS, {"table": True}, WILD)


def test_only_the_rows_read_are_listed():
    def ids_of(name, ids):
        return jax.jit(sgdx.row_grad(loss_of(READS[name]), {"table": True}))(PARAMS, ids)[1]

    rows = ids_of("index", WILD)
    assert rows["table"].tolist() == [4, 10, 4, -1, -1, -1] and rows["scale"] is None
    assert set(ids_of("cond", jnp.array([1, 7]))["table"].tolist()) == {-1, 1, 6, 7}


@pytest.mark.parametrize("seed", range(6))
def test_random_gathers(seed):
    rng = np.random.default_rng(seed)
    shape = (9, *rng.integers(1, 5, size=seed % 3).tolist())
    sizes = tuple(int(rng.integers(1, min(n, 3) + 1)) for n in shape)
    collapsed = tuple(axis for axis, n in enumerate(sizes) if n == 1 and rng.random() < 0.5)
    kept = len(shape) - len(collapsed)
    offsets = tuple(sorted(rng.permutation(kept + 2)[:kept].tolist()))
    indexed = tuple(rng.permutation(rng.integers(1, len(shape) + 1)).tolist())
    numbers = lax.GatherDimensionNumbers(offsets, collapsed, indexed)
    ids = np.stack([rng.integers(-1, shape[axis] + 1, (4, 5)) for axis in indexed], -1)

    def loss(t, ids):
        modes = ("clip", "fill")
        return sum(score(lax.gather(t, ids, numbers, sizes, mode=m, fill_value=0)) for m in modes)

    assert_matches_dense(loss, normal(shape), True, ids.astype(np.int8))


@pytest.mark.parametrize(
    ("stored", "computed"), [("float32", "bfloat16"), ("bfloat16", "float32"), ("float32", None)]
)
def test_linen(stored, computed):
    nn = pytest.importorskip("flax.linen")

    class Model(nn.Module):
        @nn.compact
        def __call__(self, ids):
            words = nn.Embed(11, 4, dtype=computed, param_dtype=stored, name="words")
            kind = nn.Embed(1, 4, dtype=computed, param_dtype=stored, name="kind")
            return score(words(ids) + kind(0 * ids)) + score(words(ids[0] - 2))

    params = jax.jit(Model().init)(jax.random.key(0), IDS)
    found = assert_matches_dense(
        Model().apply, params, True, IDS, tolerance=0.03 if computed else 1e-5
    )
    assert found == [[4, 1, 4, 7, 0, 10, 2, 10, 2]]


@pytest.mark.parametrize("transform", ["jit", "remat"])
def test_nnx(transform):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    graph, params = nnx.split(nnx.Embed(11, 4, rngs=nnx.Rngs(0)))

    def loss(params, ids):
        embed = nnx.merge(graph, params, copy=True)
        return score(getattr(nnx, transform)(lambda m: m(ids))(embed) * embed(ids // 2))

    assert len(*assert_matches_dense(loss, params, {"embedding": True}, IDS)) == 12


def test_ids_may_name_an_nnx_param_and_not_its_value():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    params, rows = nnx.State({"embedding": nnx.Param(PARAMS["table"])}), {"embedding": IDS}
    picked, opt = sgdx.gather_rows(params, rows), sgdx.sgd(1.0)
    assert_allclose(picked["embedding"][...], PARAMS["table"][IDS])
    _, new = opt.step(picked, opt.init(params), params, rows=rows)
    assert_allclose(new["embedding"][...], PARAMS["table"].at[IDS].add(-PARAMS["table"][IDS]))


def test_equinox_with_leaves_that_are_not_weights():
    eqx = pytest.importorskip("equinox")
    embed = eqx.nn.Embedding(weight=PARAMS["table"])
    model = eqx.nn.Sequential([embed, eqx.nn.Lambda(jnp.tanh), eqx.nn.Dropout(0.5, inference=True)])

    def loss(model, ids, *, how):
        return getattr(jnp, how)(jax.vmap(model)(ids))

    def tables(model):
        return eqx.tree_at(lambda m: m[0].weight, jax.tree.map(lambda _: False, model), True)

    grads, rows = eqx.filter_jit(sgdx.row_grad(loss, tables))(model, IDS[0], how="sum")
    assert grads[2].p is None
    opt = sgdx.adagrad(0.1)
    found = opt.step(grads, opt.init(model), model, rows=rows)[1]
    dense = eqx.filter_jit(eqx.filter_grad(loss))(model, IDS[0], how="sum")
    wanted = opt.step(dense, opt.init(model), model)[1]
    assert_allclose(found[0].weight, wanted[0].weight, rtol=1e-6)


def test_aux_may_use_the_table_whole_and_effects_happen_once():
    calls = []

    def loss(params):
        jax.debug.callback(lambda: calls.append(1))
        return params["table"][3].sum(), {"norm": jnp.linalg.norm(params["table"]), "all": params}

    (_, aux), (_, rows) = sgdx.row_value_and_grad(loss, {"table": True}, has_aux=True)(PARAMS)
    jax.effects_barrier()
    assert calls == [1] and rows["table"].tolist() == [3]
    chex.assert_trees_all_close(aux, loss(PARAMS)[1])


def test_a_table_that_is_not_read_takes_no_step():
    grads, rows = sgdx.row_grad(lambda p: p["scale"], {"table": True})(PARAMS)
    opt = sgdx.adamw(0.1)
    _, params = opt.step(grads, opt.init(PARAMS), PARAMS, rows=rows)
    assert (params["table"] == PARAMS["table"]).all() and params["scale"] != PARAMS["scale"]


def test_row_grad_can_be_mapped_and_differentiated():
    loss = loss_of(READS["index"])

    def penalty(grad):
        def of(params):
            grads = jax.vmap(grad, (None, 0))(params, IDS[:, 1:])
            return jnp.sum(grads["table"] ** 2)

        return jax.jit(jax.grad(of))(PARAMS)

    by_rows = sgdx.row_grad(loss, {"table": True})
    found = penalty(lambda *args: by_rows(*args)[0])
    chex.assert_trees_all_close(found, penalty(jax.grad(loss)), atol=1e-5)


@pytest.mark.parametrize(("dtype", "read"), [("float32", "scan"), ("bfloat16", "take")])
def test_nothing_as_large_as_the_table_is_made(dtype, read):
    def loss(t, ids):
        t = t.astype(jnp.float32 if dtype == "bfloat16" else jnp.bfloat16)
        return score(READS[read](t, ids))

    table = jax.ShapeDtypeStruct((10**6, 4), dtype)
    jax.config.update("jax_disable_most_optimizations", False)
    memory = jax.jit(sgdx.row_grad(loss, True)).lower(table, IDS).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 10**5


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.usefixtures("on_a_cpu")
def test_a_sharded_table_and_batch(axis_type):
    mesh = cpu_mesh((2, 2), ("data", "model"), getattr(jax.sharding.AxisType, axis_type))
    table, ids = normal((12, 4)), IDS.T[:2]

    def loss(t, ids):
        if axis_type == "Auto":
            return jnp.sin(lax.with_sharding_constraint(t, jax.P("model"))[ids]).sum()
        # As nnx.Embed does it, and as jax.numpy does.
        take = jax.sharding.auto_axes(lambda t, i: jnp.take(t, i, 0), out_sharding=jax.P("data"))
        return jnp.sin(take(t, ids) + t.at[ids + 1].get(out_sharding=jax.P("data"))).sum()

    with jax.set_mesh(mesh):
        table, ids = jax.device_put((table, ids), (jax.P("model"), jax.P("data")))
        assert_matches_dense(loss, table, True, ids)


@pytest.mark.usefixtures("on_a_cpu")
def test_each_shard_of_a_shard_map_gets_its_own_rows():
    mesh = cpu_mesh((2,), ("data",))
    grad = sgdx.row_grad(lambda t, ids: jnp.sin(t[ids]).sum(), True)
    sharded = jax.shard_map(
        grad, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P("data")
    )
    chex.assert_trees_all_close(
        jax.jit(sharded)(PARAMS["table"], IDS), jax.jit(grad)(PARAMS["table"], IDS), atol=1e-6
    )


@jax.custom_vjp
def reversed_gradient(t, ids):
    return t[ids]


reversed_gradient.defvjp(lambda t, ids: (t[ids], t), lambda t, g: (-t, None))

WHOLE = {
    "dot_general": lambda t, ids: t[ids] @ lax.dot_general(t, t, (((0,), (0,)), ((), ()))),
    "transpose": lambda t, ids: t[ids] @ t.T,
    "mul": lambda t, ids: jax.jit(lambda t: (2 * t)[ids])(t),
    "gather": lambda t, ids: t[:, ids],
    "slice": lambda t, ids: lax.slice_in_dim(t, 0, 1, axis=1),
    "scan": lambda t, ids: lax.map(jnp.sum, t),
    "reduce_sum": lambda t, ids: lax.map(lambda i: t[i] * t.sum(), ids),
    "reduce_max": lambda t, ids: lax.cond(ids[0, 0] > 0, lambda: t.max(), lambda: t[0, 0]),
    "custom_vjp_call": reversed_gradient,
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_table_used_whole_is_refused_with_the_place(name):
    grad = sgdx.row_grad(loss_of(WHOLE[name]), {"table": True})
    with pytest.raises(ValueError, match=rf"'table' is used whole, by {name} at .*test_row_grad"):
        jax.eval_shape(grad, PARAMS, IDS)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"tabel": True}, "marks 'tabel'.* matrices are at 'table'"),
        ("table", "it is a mask of the weights"),
        ({"table": IDS}, "it is a mask of the weights"),
        (True, "'scale', a scalar"),
    ],
)
def test_a_bad_mask_is_explained(tables, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sgdx.row_grad(loss_of(READS["index"]), tables)(PARAMS, IDS)


def test_a_loss_of_the_wrong_form_is_explained():
    with pytest.raises(TypeError, match="must return a pair"):
        sgdx.row_value_and_grad(jnp.sum, False, has_aux=True)(jnp.ones(2))
    with pytest.raises(TypeError, match="scalar-output"):
        sgdx.row_grad(lambda t: t[:2], True)(jnp.ones(3))

"""States saved by sgdx 0.2. Never regenerate the files: they stand for users' checkpoints.

format_2.tar.xz was written by release 0.2.0 with jax 0.10.2, from `format_2_cases.py`. It has two
Orbax checkpoints, `states` and `fit`, and `records.pickle`, which has a dict for each case:

    pickle, flax             the state, as `pickle.dumps` and Flax's `to_bytes` gave it
    optimizer                the pickled optimizer, unless it holds a closure of optax's
    state, readings          the leaves of the state and of its `readings`, as NumPy arrays
    params, grads            the other arguments of the next step
    next_state, next_params  its results; the state as a list of leaves
"""

import functools
import io
import pickle
import tarfile
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import sgdx
from sgdx import ports
from sgdx.convert import format_2
from tests.common import run, wide
from tests.format_2_cases import CASES, random_tree, readings, step, train

pytestmark = pytest.mark.usefixtures("quick_compilation")

SAVED = Path(__file__).parent / "saved_states" / "format_2.npz"
WEIGHTS = {"wide": jnp.ones((2, 3)), "narrow": jnp.ones((2, 3), jnp.bfloat16)}
GRADS = dict.fromkeys(WEIGHTS, np.cos(np.arange(5 * 6).reshape(5, 2, 3), dtype=np.float32) + 0.5)
CLIPPED = sgdx.clip_by_global_norm(1.0), sgdx.adamw(0.01), sgdx.average_weights(0.9)
OPTIMIZERS = {
    "recipe": sgdx.apply_if_finite(sgdx.MultiSteps(sgdx.chain(*CLIPPED), 2), 1),
    "8bit": sgdx.adam(sgdx.schedules.on_plateau(0.01), state_precision="8bit"),
    "schedule_free": sgdx.schedule_free_adamw(0.01),
    "torch": ports.torch.NAdam(),
    "optax": ports.optax.chain(ports.optax.adam(0.01), optax.trace(0.5)),
}


def by_name(name, state):
    pairs = jax.tree.leaves_with_path(state)
    return {f"{name}:{jax.tree_util.keystr(k, simple=True, separator='/')}": x for k, x in pairs}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_state_after_five_steps_fits_todays_template(name):
    opt = OPTIMIZERS[name]
    wanted = run(opt, WEIGHTS, GRADS)[0]
    earlier = format_2.template(opt, WEIGHTS)
    template = by_name(name, earlier)
    with np.load(SAVED) as file:
        saved = {key: file[key] for key in file if key.startswith(f"{name}:")}
    assert saved.keys() == template.keys()
    # NumPy keeps bfloat16 as plain bytes.
    leaves = [
        saved[k].view(x.dtype) if saved[k].dtype.kind == "V" else saved[k]
        for k, x in template.items()
    ]
    state = jax.tree.structure(earlier).unflatten(leaves)
    state = sgdx.convert_state(state, opt, WEIGHTS) if name == "optax" else state
    chex.assert_trees_all_equal_shapes_and_dtypes(state, wanted)
    if name == "8bit":
        state, wanted = opt.moments(state), opt.moments(wanted)
    for found, right in zip(*map(jax.tree.leaves, (state, wanted)), strict=True):
        found, right = np.float64(found), np.float64(right)
        assert np.linalg.norm(found - right) <= (0.4 if name == "8bit" else 0.03) * np.linalg.norm(
            right
        )


QUICK = ("sgdx-adamw-8bit", "sgdx-soap-weight_decay-mask-auto", "recipe", "optax-schedule")
EACH_CASE = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in CASES]
)
# Other libraries' own warnings, about shardings and about JAX's deprecations.
QUIET = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("format_2")
    with tarfile.open(SAVED.with_suffix(".tar.xz")) as archive:
        archive.extractall(path, filter="data")
    return path


@pytest.fixture(scope="module")
def records(folder):
    return pickle.loads((folder / "records.pickle").read_bytes())


def is_ported(name):
    """Whether the case uses the optax port, whose states are now laid out as optax's."""
    return name.startswith(("optax-", "contrib-"))


def template(name):
    """A state for a case, with zeros for its arrays: today's, or for the optax port 0.2's."""
    opt = CASES[name]()
    init = functools.partial(format_2.template, opt) if is_ported(name) else opt.init
    shapes = jax.eval_shape(init, random_tree(0))
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)


def from_orbax(path, like):
    ocp = pytest.importorskip("orbax.checkpoint")
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, like)


def assert_whole(state, like, record):
    """The state has today's structure and types, and each of the saved values."""
    assert jax.tree.structure(state) == jax.tree.structure(like)
    for found, blank, saved in zip(
        *map(jax.tree.leaves, (state, like, record["state"])), strict=True
    ):
        assert (found.shape, found.dtype) == (blank.shape, blank.dtype)
        assert_array_equal(wide(found), wide(saved), strict=True)


def assert_near(found, wanted, error):
    """A last bit may differ from 0.2's, and the rounding noise, which hashes it, with it."""
    for x, y in zip(*map(jax.tree.leaves, (found, wanted)), strict=True):
        if x.dtype == jnp.uint16:
            # The second moment's ten bits. `next_params` shows the first moment.
            assert_allclose(x >> 6, y >> 6, atol=1)
        elif jnp.issubdtype(x.dtype, jnp.floating):
            rounding = jnp.finfo(x.dtype).eps.astype(float) * abs(wide(y))
            assert_allclose(np.maximum(abs(wide(x) - wide(y)), rounding), rounding, atol=error(y))
        else:
            assert_array_equal(x, y)


def assert_steps_as_saved(name, opt, state, record):
    params = record["params"]
    state, found = jax.jit(functools.partial(step, name, opt))(record["grads"], state, params)
    for key, w in params.items():
        # The step is taken with the moments as they have just been rounded.
        is_narrow = key == "narrow" or any(x in name for x in ("16bit", "mu_dtype", "optax-recipe"))
        share = 0.3 if "8bit" in name else 0.02 if is_narrow else 2e-4
        size = abs(wide(record["next_params"][key]) - wide(w)).max()
        assert_near(found[key], record["next_params"][key], lambda _, e=share * size: e)
    share = 0.3 if "8bit" in name else 2e-4
    wanted = record["next_state"]
    if is_ported(name):
        wanted = sgdx.convert_state(
            jax.tree.structure(template(name)).unflatten(wanted), opt, params
        )
        # A counter that 0.2 did not have starts from 0, and its 16-bit moments may be wide now.
        if optax.tree.get(state, "roundings") is not None:
            wanted = optax.tree.set(wanted, roundings=optax.tree.get(state, "roundings"))
        share = max(share, 0.02)
    assert_near(state, wanted, lambda y: share * abs(wide(y)).max())


@EACH_CASE
def test_a_pickled_state_loads_whole_and_takes_the_same_next_step(name, records):
    opt, record = CASES[name](), records[name]
    state = pickle.loads(record["pickle"])
    assert_whole(state, template(name), record)
    if name.endswith(("-32bit", "-8bit")) and "_codes" not in str(jax.tree.structure(state)):
        # Its arrays have the types that the same rule steps from under "auto" or "16bit".
        return
    if is_ported(name):
        state = sgdx.convert_state(state, opt, record["params"])
        chex.assert_trees_all_equal_shapes_and_dtypes(
            state, jax.eval_shape(opt.init, record["params"])
        )
    else:
        found = jax.jit(functools.partial(readings, opt))(state, record["params"])
        assert_near(found, record["readings"], lambda y: 1e-5 * abs(wide(y)).max())
    assert_steps_as_saved(name, opt, state, record)


def test_a_pickled_optimizer_does_not_stop_a_state_from_loading(records):
    for name in CASES:
        file = io.BytesIO(
            records[name].get("optimizer", pickle.dumps(None)) + records[name]["pickle"]
        )
        _, state = (format_2.Unpickler(file).load() for _ in range(2))
        for found, saved in zip(jax.tree.leaves(state), records[name]["state"], strict=True):
            assert_array_equal(wide(found), wide(saved))


@QUIET
@pytest.mark.slow
@pytest.mark.parametrize("library", ["flax", "orbax"])
def test_flax_and_orbax_restore_the_same_states(library, folder, records):
    """Each is then the pickled state, bit for bit, so its next step is the one tested above."""
    templates = {name: template(name) for name in CASES}
    if library == "orbax":
        states = from_orbax(folder / "states", templates)
    else:
        from_bytes = pytest.importorskip("flax.serialization").from_bytes
        # Flax cannot save the OrderedDict of a named chain, in optax either.
        del templates["optax-named"]
        states = {name: from_bytes(like, records[name]["flax"]) for name, like in templates.items()}
    for name, like in templates.items():
        assert_whole(states[name], like, records[name])
    if library == "orbax":
        bare = from_orbax(folder / "states", None)
    else:
        restore = pytest.importorskip("flax.serialization").msgpack_restore
        bare = {name: restore(records[name]["flax"]) for name in templates}
    for name in filter(is_ported, templates):
        convert = functools.partial(
            sgdx.convert_state, optimizer=CASES[name](), params=records[name]["params"]
        )
        chex.assert_trees_all_equal(convert(bare[name]), convert(states[name]))


@QUIET
@pytest.mark.parametrize("library", ["flax", "pickle", "orbax"])
def test_fit_carries_on_from_a_checkpoint(library, folder, records):
    params = {"wide": random_tree(0)["wide"]}
    like, record = sgdx.Checkpoint(params, sgdx.adam(0.1).init(params)), records["fit"]
    if library == "orbax":
        start = from_orbax(folder / "fit", like)
    elif library == "flax":
        start = pytest.importorskip("flax.serialization").from_bytes(like, record["flax"])
    else:
        start = pickle.loads(record["pickle"])
    end = train(start, 1)
    assert (end.step, end.epoch, end.offset) == (5, 1, 2)
    chex.assert_trees_all_close(end.params, record["next_params"], atol=1e-6)

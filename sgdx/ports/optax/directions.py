"""optax's `scale_by_*` transformations and the other parts of its optimizers, on sgdx's engine.

Each has optax's arguments, arithmetic and state, and also takes `state_precision`.
"""

from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from sgdx import _checks, _trees
from sgdx._optax import optax
from sgdx.engine.link import Link
from sgdx.engine.optimizer import Optimizer
from sgdx.engine.scalars import Hyperparameter
from sgdx.links.optax_state import OptaxDirection
from sgdx.optimizers import elementwise
from sgdx.optimizers.factory import direction_of, from_rule, with_dtype, with_held_decays
from sgdx.ports.optax.widening import Filter, ported
from sgdx.rules import layerwise, variants
from sgdx.state.storage import CODES, Precision


def with_record(optimizer: Optimizer, record: type, **fields: str) -> Link:
    """The optimizer's direction, with each of its moments in the given field of optax's record.

    It keeps a `State` only for what optax has no counterpart of, and so no room for: 8-bit codes,
    or a schedule or 16-bit rounding in a rule that optax keeps no count for.
    """
    direction = direction_of(with_held_decays(optimizer)).with_layout(keys=fields)
    layout = direction.layout
    is_coded = layout.scales_rows or CODES in layout.dtypes_for(jnp.dtype("float32"))
    has_schedule = any(map(_trees.is_function, optimizer.hyperparameters.values()))
    needs_count = has_schedule or layout.precision in ("16bit", "8bit")
    if is_coded or (needs_count and "count" not in record._fields):  # type: ignore[attr-defined]
        return direction
    return OptaxDirection(direction, record)


def _counting_twin(record: type, is_counted: bool) -> type:
    """optax does not export the records that RMSprop has under `bias_correction`."""
    make = optax.scale_by_stddev if record is optax.ScaleByRStdDevState else optax.scale_by_rms
    return type(make(bias_correction=True).init(())) if is_counted else record


def trace(
    decay: Hyperparameter, nesterov: bool, dtype: DTypeLike | None, precision: Precision
) -> Link:
    optimizer = from_rule(
        variants.OPTAX_TRACE, 1.0, state_precision=precision, decay=decay, nesterov=bool(nesterov)
    )
    return with_record(with_dtype(optimizer, "v", dtype), optax.TraceState, v="trace")


def ema(decay: Hyperparameter, dtype: DTypeLike | None, precision: Precision) -> Link:
    optimizer = from_rule(variants.OPTAX_EMA, 1.0, state_precision=precision, decay=decay)
    return with_record(with_dtype(optimizer, "m", dtype), optax.EmaState, m="ema")


def scale_by_trust_ratio(
    trust_coefficient: Hyperparameter = 1.0, eps: Hyperparameter = 0.0
) -> Link:
    rule = layerwise.OPTAX_TRUST_RATIO
    optimizer = from_rule(rule, 1.0, trust_coefficient=trust_coefficient, eps=eps)
    return with_record(optimizer, optax.EmptyState)


def scale_by_rss(initial: ArrayLike, eps: Hyperparameter, precision: Precision) -> Link:
    optimizer = elementwise.adagrad(1.0, initial, eps, state_precision=precision)
    return with_record(optimizer, optax.ScaleByRssState, G="sum_of_squares")


def scale_by_rms(
    decay: Hyperparameter,
    eps: Hyperparameter,
    initial_scale: ArrayLike,
    eps_in_sqrt: bool,
    bias_correction: bool,
    centered: bool,
    precision: Precision,
) -> Link:
    """`optax.scale_by_rms` or, if centred, `optax.scale_by_stddev`."""
    switches: dict[str, Any] = {
        "eps_in_sqrt": bool(eps_in_sqrt),
        "bias_correction": bool(bias_correction),
    }
    if not centered:
        optimizer = elementwise.rmsprop(
            1.0, decay, eps, initial_scale, **switches, state_precision=precision
        )
        return with_record(
            optimizer, _counting_twin(optax.ScaleByRmsState, bias_correction), E="nu"
        )
    _checks.check_hyperparameters(_checks.FRACTION, decay=decay)
    shared = 1.0, None, None, None, precision, {"E": initial_scale}
    optimizer = from_rule(variants.OPTAX_STDDEV, *shared, decay=decay, eps=eps, **switches)
    # The variance is the difference of these two, and 16 bits would lose it.
    optimizer = optimizer.with_layout(wide=("mean", "E"))
    record = _counting_twin(optax.ScaleByRStdDevState, bias_correction)
    return with_record(optimizer, record, mean="mu", E="nu")


def scale_by_adadelta(
    rho: Hyperparameter = 0.9, eps: Hyperparameter = 1e-6, *, state_precision: Precision = "auto"
) -> Link:
    """The direction of `adadelta`, with no rate."""
    optimizer = elementwise.adadelta(1.0, rho, eps, state_precision=state_precision)
    return with_record(optimizer, optax.ScaleByAdaDeltaState, E="e_g", D="e_x")


def scale_by_adam(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    state_precision: Precision = "auto",
) -> Link:
    """The direction of `adam`, with no rate."""
    own = b1, b2, eps, eps_root, mu_dtype
    optimizer = elementwise.adam(1.0, *own, nesterov=nesterov, state_precision=state_precision)
    return with_record(optimizer, optax.ScaleByAdamState, m="mu", v="nu")


def scale_by_adamax(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    *,
    state_precision: Precision = "auto",
) -> Link:
    """The direction of `adamax`, with no rate."""
    rule = variants.INNER_EPS_ADAMAX
    optimizer = from_rule(rule, 1.0, state_precision=state_precision, b1=b1, b2=b2, eps=eps)
    return with_record(optimizer, optax.ScaleByAdamState, m="mu", u="nu")


def scale_by_amsgrad(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    mu_dtype: DTypeLike | None = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    *,
    state_precision: Precision = "auto",
) -> Link:
    """The direction of `amsgrad`, with no rate."""
    own = b1, b2, eps, eps_root, mu_dtype, bias_correction_mu, bias_correction_nu
    optimizer = elementwise.amsgrad(1.0, *own, state_precision=state_precision)
    return with_record(optimizer, optax.ScaleByAmsgradState, m="mu", v="nu", v_max="nu_max")


def scale_by_radam(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.999,
    eps: Hyperparameter = 1e-8,
    eps_root: Hyperparameter = 0.0,
    threshold: Hyperparameter = 5.0,
    *,
    nesterov: bool = False,
    state_precision: Precision = "auto",
) -> Link:
    """The direction of `radam`, with no rate."""
    own = b1, b2, eps, eps_root, threshold
    optimizer = elementwise.radam(1.0, *own, nesterov=nesterov, state_precision=state_precision)
    return with_record(optimizer, optax.ScaleByAdamState, m="mu", v="nu")


def scale_by_lion(
    b1: Hyperparameter = 0.9,
    b2: Hyperparameter = 0.99,
    mu_dtype: DTypeLike | None = None,
    *,
    mode: str = "hard",
    smooth_beta: float = 1.0,
    state_precision: Precision = "auto",
) -> Link:
    """The direction of `lion`, with no rate. The other modes are optax's own, in float32."""
    if mode != "hard":
        build = ported(optax.scale_by_lion, Filter)
        return build(b1, b2, mu_dtype, mode=mode, smooth_beta=smooth_beta)
    optimizer = elementwise.lion(1.0, b1, b2, mu_dtype, state_precision=state_precision)
    return with_record(optimizer, optax.ScaleByLionState, m="mu")

"""What a later release of optax may change."""

import subprocess
import sys

# What sgdx itself is built on. Every other name may go.
DROP_NAMES = """
import warnings
import optax

kept = {
    "ApplyIfFiniteState", "EmptyState", "GradientTransformation", "GradientTransformationExtraArgs",
    "MaskedState", "MultiStepsState", "PartitionState", "apply_updates", "safe_increment",
    "ScaleByScheduleState", "contrib", "schedules", "transforms", "tree",
}
yogi = optax.yogi
for module in (optax, optax.contrib, optax.transforms, optax.schedules):
    for name in [x for x in vars(module) if not x.startswith("_") and x not in kept]:
        delattr(module, name)

def deprecated(name):
    if name != "yogi":
        raise AttributeError(name)
    warnings.warn("yogi is deprecated", DeprecationWarning)
    return yogi

optax.__getattr__ = deprecated
warnings.filterwarnings("error", "yogi")

import sgdx
from sgdx.ports import optax as port

for module, name in [(port, "optimistic_adam"), (port, "ema"), (port.contrib, "sophia")]:
    assert not hasattr(module, name) and name not in dir(module), name
assert isinstance(port.yogi(0.1), sgdx.Link)
opt = port.sgd(0.5, 0.9)
assert opt.step(1.0, opt.init(1.0), 1.0)[1] == 0.5
"""


def test_sgdx_imports_and_steps_whatever_names_optax_drops():
    result = subprocess.run([sys.executable, "-c", DROP_NAMES], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

"""The names that the port leaves to optax, whichever version is installed."""

import sys
from collections.abc import Callable
from types import ModuleType

from sgdx._optax import is_dropped


def forward(
    own: dict[str, object], module: ModuleType
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for the module whose globals are `own`.

    It takes out of `own` the ports of what optax has dropped, and lets optax's submodules be
    imported under this module's name.
    """
    for name in [name for name, x in own.items() if is_dropped(x)]:
        del own[name]
    public = [name for name in dir(module) if not name.startswith("_")]

    for name in set(public) - own.keys():
        if isinstance(submodule := vars(module).get(name), ModuleType):
            sys.modules[f"{own['__name__']}.{name}"] = submodule

    def find(name: str) -> object:
        if name == "__all__":
            return getattr(module, name, public)
        if name.startswith("__") and name != "__version__":
            raise AttributeError(f"module {own['__name__']!r} has no attribute {name!r}")
        return getattr(module, name)

    return find, lambda: sorted({*public, *own})

"""The names that the port leaves to optax, whichever version is installed."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from sgdx._optax import is_dropped


def forward(
    own: dict[str, Any], module: ModuleType
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for the module whose globals are `own`.

    It takes out of `own` the ports of what optax has dropped.
    """
    for name in [name for name, x in own.items() if is_dropped(x)]:
        del own[name]
    public = [name for name in dir(module) if not name.startswith("_")]

    def find(name: str) -> Any:
        if name == "__all__":
            return getattr(module, name, public)
        if name.startswith("__") and name != "__version__":
            raise AttributeError(f"module {own['__name__']!r} has no attribute {name!r}")
        return getattr(module, name)

    return find, lambda: sorted({*public, *own})

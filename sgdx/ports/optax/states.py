"""Pickles from sgdx 0.2 name subclasses of `State` here. They load as that, for `convert_state`."""

from sgdx.state.format import State


def __getattr__(name: str) -> type[State]:
    if not name.endswith("State"):
        raise AttributeError(name)
    return State

"""`convert_state`: carrying on from a state of optax, another precision or an earlier sgdx."""

import sys

import sgdx.state
from sgdx.convert import format_1, format_2

__all__ = ["format_1", "format_2"]

# The name under which 0.2 documented this module.
sys.modules["sgdx.state.format_1"] = vars(sgdx.state)["format_1"] = format_1

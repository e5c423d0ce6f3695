"""Other libraries' optimizers, with their names, arguments, defaults and trajectories."""

from sgdx.ports import keras, optax, torch

__all__ = ["keras", "optax", "torch"]

"""sgdx beside optax and torch: `python -m experiments.benchmark`."""

"""The training loop behind ``sgdx.fit`` and ``sgdx.sweep``, for any optax-style optimizer."""

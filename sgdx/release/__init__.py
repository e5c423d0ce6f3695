"""`train_step`: reorders a gradient and a step, so that each layer's gradient is freed at once."""

"""One pass over a leaf: a native loop on a CPU, and the same jaxpr through XLA elsewhere."""

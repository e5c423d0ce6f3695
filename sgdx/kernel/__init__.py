"""Runs a pass: one function applied to each of some leaves, reading and writing every array once.

On one CPU device a pass can run in the native loop, which sgdx compiles with LLVM. Everywhere else
XLA compiles the same jaxpr. `fuse.Fused` is the entry point.
"""

"""Compiling kernels, and the low-level arithmetic that they share."""

"""Checks that a fast path reproduces the model that it was made from."""

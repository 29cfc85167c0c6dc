"""Approximations that follow a network's slopes."""

"""Runs a model's own code in processes that the operating system confines.

`pickling` saves the model where it was fitted. `environments` finds or builds the Python that it
needs. `pool` starts workers there, under `confinement`, and each runs `main`.
"""

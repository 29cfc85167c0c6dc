"""The places in which a model's own code can run."""

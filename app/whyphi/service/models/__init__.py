"""Use cases about registered models."""

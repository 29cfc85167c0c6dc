"""A model, a background and rows become explanations."""

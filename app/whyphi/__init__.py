"""Say why a model made one prediction."""

"""The parts of a model package, and the other formats in which a model can arrive."""

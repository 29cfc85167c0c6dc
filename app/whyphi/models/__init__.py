"""A fitted model or its file becomes a verified `Model`."""

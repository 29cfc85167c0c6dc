"""One router for each concept."""

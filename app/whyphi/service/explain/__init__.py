"""Use cases that explain rows."""

"""Versions, aliases and backgrounds, and the cache of prepared engines."""

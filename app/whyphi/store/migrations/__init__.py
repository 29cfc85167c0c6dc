"""Alembic's scripts. `store.upgrade` runs them at every start."""

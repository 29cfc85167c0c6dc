"""The chain that seals records, its verification, replay and bundles."""

"""Records, the chain that seals them, replay, bundles and erasure."""

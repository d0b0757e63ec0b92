"""Which models are loaded: queueing, eviction, supervision and resuming."""

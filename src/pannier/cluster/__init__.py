"""Replicas on several machines: one front routes requests to nodes, and each node runs its own fleet."""

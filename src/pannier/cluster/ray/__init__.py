"""Ray Serve, which starts a replica on each node and carries the messages to it."""

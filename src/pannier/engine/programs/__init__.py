"""The processes that the server starts."""

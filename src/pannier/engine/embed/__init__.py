"""The loop of a model that embeds or reranks."""

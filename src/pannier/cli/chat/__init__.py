"""What `pannier run` does with a model: a conversation, its prompt and its replies."""

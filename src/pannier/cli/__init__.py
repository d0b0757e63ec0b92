"""Commands, the chat prompt and progress bars."""

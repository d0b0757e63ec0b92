"""Messages to a prompt; text back to content, thinking and tool calls."""

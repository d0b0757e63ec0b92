"""The two template languages, each behind the same interface: a conversation in, a prompt's text out."""

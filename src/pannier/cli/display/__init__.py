"""Text, tables and progress for a terminal or a pipe."""

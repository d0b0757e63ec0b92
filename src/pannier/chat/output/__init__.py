"""What a model writes, as content, thinking and tool calls: read by `parser`, enforced by `grammar`.

Both interpret the rows of `families`, which are written in the terms of `syntax`.
"""

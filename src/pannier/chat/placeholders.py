"""The text that stands for an image or a clip while a prompt is rendered."""

import re
import secrets

# The secret keeps a user's own text from passing for a placeholder.
PLACEHOLDER_START = f"[img-{secrets.token_hex(8)}-"
PLACEHOLDER = re.compile(re.escape(PLACEHOLDER_START) + r"(\d+)\]")


def placeholder(number: int) -> str:
    return f"{PLACEHOLDER_START}{number}]"

"""What was typed at the chat prompt, in the file that Ollama keeps it in: one entry a line."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import history

_RECALLED = 1000


class History(history.History):
    """A file that cannot be read or written costs the history, not the chat."""

    def __init__(self, path: Path, enabled: bool) -> None:
        super().__init__()
        self.path = path
        self.enabled = enabled

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            return reversed(self.path.read_text(encoding="utf-8", errors="replace").splitlines()[-_RECALLED:])
        return ()

    def store_string(self, string: str) -> None:
        # The file cannot hold an entry of several lines, so such an entry lasts for this chat only.
        if self.enabled and len(string.splitlines()) == 1 and string.strip() != "/set nohistory":
            with suppress(OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                with open(self.path, "a", encoding="utf-8", errors="replace", opener=_for_owner_only) as file:
                    file.write(f"{string}\n")


def _for_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)

"""Asks llguidance whether a grammar compiles. It runs in a child, since a client's schema may crash or hang it."""

import json
import threading

from pannier.child import Child, ChildFailedError, serve
from pannier.errors import InvalidRequestError

DEADLINE_S = 20.0


class Checker:
    """The child is started when it is first needed, and ends when its pipe closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.child: Child | None = None

    def complaint(self, lark: str) -> str:
        """Blocks. Empty if the grammar compiles."""
        with self._lock:
            if self.child and self.child.process.poll() is not None:
                self.child.close()
                self.child = None
            self.child = self.child or Child(__name__)
            try:
                return str(json.loads(self.child.ask(lark, DEADLINE_S)))
            except ChildFailedError:
                raise InvalidRequestError(
                    f"the schema crashed its compiler or took it over {DEADLINE_S:g} s; simplify the schema"
                ) from None


def _complaint(question: bytes) -> str:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(json.loads(question))
    return messages[0] if failed else ""


if __name__ == "__main__":
    serve(_complaint)

"""Compiles grammars and validates answers. It runs in a child, since a client's schema may crash or hang either."""

import json
import threading
from typing import Any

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
        return self._ask({"lark": lark})

    def flaw(self, schema: dict[str, Any]) -> str:
        """Blocks. Where and why the validator cannot read the schema, or ""."""
        return self._ask({"schema": json.dumps(schema)})

    def violation(self, schema: dict[str, Any], document: str) -> str:
        """Blocks. The first rule that the JSON text breaks, with its place, or ""."""
        return self._ask({"schema": json.dumps(schema), "document": document})

    def deviation(self, lark: str, text: str) -> str:
        """Blocks. Where the text leaves the grammar, or ""."""
        return self._ask({"lark": lark, "text": text})

    def _ask(self, question: dict[str, str]) -> str:
        with self._lock:
            if self.child and self.child.process.poll() is not None:
                self.child.close()
                self.child = None
            self.child = self.child or Child(__name__)
            try:
                return str(json.loads(self.child.ask(question, DEADLINE_S)))
            except ChildFailedError:
                raise InvalidRequestError(
                    f"the schema crashed its compiler or took it over {DEADLINE_S:g} s; simplify the schema"
                ) from None


def _complaint(lark: str) -> str:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(lark)
    return messages[0] if failed else ""


def _deviation(lark: str, text: str) -> str:
    from llguidance import LLMatcher, LLTokenizer

    data, matcher = text.encode(), LLMatcher(LLTokenizer("byte"), lark, log_level=0)
    if (count := matcher.try_consume_tokens(list(data))) < len(data):
        return f"at {data[count : count + 40].decode(errors='ignore')!r}"
    return "" if matcher.is_accepting() else "by ending early"


def _violation(schema: str, document: str | None = None) -> str:
    from jsonschema_rs import Draft202012Validator, ValidationError

    try:
        validator = Draft202012Validator(json.loads(schema), validate_formats=False, offline=True)
    except ValidationError as error:
        return f"at {_pointer(error.instance_path)}: {error.message:.200}"
    try:
        if document is not None:
            validator.validate(json.loads(document))
    except ValidationError as error:
        rule = next((step for step in reversed(error.schema_path) if isinstance(step, str)), "false")
        return f'rule "{rule}" at {_pointer(error.instance_path)} ({error.message:.200})'
    return ""


def _pointer(steps: list[str | int]) -> str:
    return "/".join(map(str, ["#", *steps]))


def _answer(line: bytes) -> str:
    question = json.loads(line)
    if "text" in question:
        return _deviation(**question)
    return _complaint(**question) if "lark" in question else _violation(**question)


if __name__ == "__main__":
    serve(_answer)

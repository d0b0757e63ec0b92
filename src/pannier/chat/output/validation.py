"""Checks a finished answer against the rules that its grammar could not hold."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field

from pannier.chat.output.checker import Checker
from pannier.chat.output.kinds import Schema
from pannier.chat.request import Delta
from pannier.errors import InvalidAnswerError

_checker = Checker()  # apart from the compiler's, so that no finished answer waits for a slow schema


@dataclass(frozen=True)
class Checks:
    document: Schema | None = None
    arguments: dict[str, Schema] = field(default_factory=dict)  # by tool

    def __bool__(self) -> bool:
        return self.document is not None or bool(self.arguments)


def validate(checks: Checks, deltas: Iterable[Delta], *, whole: bool) -> None:
    """Blocks. The content is checked only if it is `whole`; a call always is."""
    content = []
    for delta in deltas:
        content.append(delta.content)
        for call in delta.tool_calls:
            if call.name in checks.arguments:
                _validate(checks.arguments[call.name], json.dumps(call.arguments), f'call of "{call.name}"')
    if whole and checks.document is not None and (document := "".join(content)):
        _validate(checks.document, document, "answer")


def _validate(schema: Schema, document: str, subject: str) -> None:
    if violation := _checker.violation(schema, document):
        raise InvalidAnswerError(
            f"the model's {subject} breaks the schema's {violation}; this rule can only be checked afterwards, "
            "so state it in the prompt and try again"
        )

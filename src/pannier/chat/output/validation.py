"""Checks calls and finished answers against the rules that a grammar could not hold."""

import json
from dataclasses import dataclass, field

from pannier.chat.output.checker import Checker
from pannier.chat.output.kinds import Schema
from pannier.chat.request import ToolCall
from pannier.errors import InvalidAnswerError

_REMEDY = "this rule can only be checked afterwards, so state it in the prompt and try again"

_checker = Checker()  # apart from the compiler's, so that no finished answer waits for a slow schema


@dataclass(frozen=True)
class Checks:
    """The methods block, and raise InvalidAnswerError."""

    document: Schema | None = None
    arguments: dict[str, Schema] = field(default_factory=dict)  # by tool
    texts: dict[str, str] = field(default_factory=dict)  # Lark, by custom tool

    def check_call(self, call: ToolCall) -> None:
        subject = f'call of "{call.name}"'
        if call.name in self.arguments:
            _validate(self.arguments[call.name], json.dumps(call.arguments), subject)
        if call.name in self.texts and (place := _checker.deviation(self.texts[call.name], call.arguments["input"])):
            raise InvalidAnswerError(f"the model's {subject} leaves the tool's grammar {place}; {_REMEDY}")

    def check_document(self, text: str) -> None:
        if self.document is not None:
            _validate(self.document, text, "answer")


def _validate(schema: Schema, document: str, subject: str) -> None:
    if violation := _checker.violation(schema, document):
        raise InvalidAnswerError(f"the model's {subject} breaks the schema's {violation}; {_REMEDY}")

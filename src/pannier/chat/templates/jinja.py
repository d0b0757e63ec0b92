"""Jinja chat templates."""

from datetime import datetime
from typing import Any

import msgspec

from pannier.chat.output import formats
from pannier.chat.placeholders import PLACEHOLDER_START
from pannier.chat.request import Message
from pannier.chat.templates import levels, quirks, sandbox
from pannier.chat.templates.interface import Conversation
from pannier.chat.templates.quirks import Quirk
from pannier.errors import InvalidRequestError

_TOOL_KEYS = ("name", "description", "parameters")
_LEVEL_VARIABLES = ("reasoning_effort", "reasoning_strength")


class JinjaTemplate:
    continues = False

    def __init__(self, source: str, bos: str, eos: str) -> None:
        try:
            self._template = sandbox.compile_template(source)
        except Exception as error:  # Python's compiler has errors of its own, for deep nesting and the like
            raise InvalidRequestError(
                f"the model's Jinja template cannot be read (line {getattr(error, 'lineno', 1)}: {error}); "
                "create the model with a TEMPLATE of your own"
            ) from None
        self._tokens = {"bos_token": bos, "eos_token": eos}
        self.source, self.levels = source, levels.Levels()
        self._calls = formats.choose(source).calls
        self._quirks = quirks.learn(self._render)
        self.takes_results = Quirk.NO_RESULTS not in self._quirks
        if any(name in source for name in _LEVEL_VARIABLES):
            self.levels = levels.learn(source, self._at_level)
        self._image_text = quirks.image_text(self._render, self._quirks)

    def render(self, conversation: Conversation, *, open_answer: bool = True) -> str:
        text = self._render(conversation, self._quirks, open_answer)
        # The projector writes the tokens around an image itself.
        return text.replace(self._image_text + PLACEHOLDER_START, PLACEHOLDER_START) if self._image_text else text

    def _render(self, conversation: Conversation, quirk: Quirk, open_answer: bool = True) -> str:
        variables = {
            **self._tokens,
            **self._request_variables(conversation),
            **_tool_variables(conversation, quirk),
            "messages": quirks.shape(conversation, quirk, self._calls),
            "add_generation_prompt": open_answer,
        }
        try:
            return self._template.render(variables)
        except InvalidRequestError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(f"the model's template fails on these messages: {error!s:.300}") from None

    def _request_variables(self, conversation: Conversation) -> dict[str, Any]:
        think = conversation.think
        variables: dict[str, Any] = {"enable_thinking": bool(think), "thinking": bool(think)}
        if isinstance(think, str) and (level := self.levels.nearest(think)):
            variables |= dict.fromkeys(_LEVEL_VARIABLES, level)
        for name, value in msgspec.to_builtins(conversation.variables).items():
            is_level = name in _LEVEL_VARIABLES and isinstance(value, str)
            variables[name] = (is_level and self.levels.nearest(value)) or value
        return variables

    def _at_level(self, level: str | None) -> str:
        variables = dict.fromkeys(_LEVEL_VARIABLES if level else (), level)
        sample = Conversation((Message("user", "sample_user"),), think=True, variables=variables)
        return quirks.attempt(self._render, sample, self._quirks)


def _tool_variables(conversation: Conversation, quirk: Quirk) -> dict[str, Any]:
    # to_builtins copies: real templates change the lists and dicts that they are given.
    functions = msgspec.to_builtins([{key: getattr(tool, key) for key in _TOOL_KEYS} for tool in conversation.tools])
    tools = [{"type": "function", "function": function} for function in functions]
    if Quirk.FUNCTIONS_TEXT in quirk:
        text = msgspec.json.format(msgspec.json.encode(functions), indent=4).decode()
        return {"functions": text, "datetime": datetime.now().strftime("%b %d %Y")}
    return {"tools": tools if tools or Quirk.TOOLS_ALWAYS in quirk else None}

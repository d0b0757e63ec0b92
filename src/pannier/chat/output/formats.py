"""Chooses a model's output format from its template, or from the parser that its Modelfile names."""

import re
from dataclasses import replace
from functools import lru_cache

from pannier.chat.output import go as go_templates
from pannier.chat.output.families import FAMILIES, THINKING, Family
from pannier.chat.output.parser_names import PARSERS
from pannier.chat.output.syntax import Calls, Envelope, Format, Thinking

__all__ = ["PLAIN", "Format", "choose"]

PLAIN = Format()

_SWITCH = re.compile(r"enable_thinking|\.Think\b|\.IsThinkSet|\b(if|elif|and|not|set) thinking\b")


@lru_cache(maxsize=64)
def choose(template: str, parser_name: str | None = None, *, go: bool = False) -> Format:
    """Return the format. What neither the name nor the template shows is left out, never guessed."""
    if parser_name in PARSERS:
        name, thinking = PARSERS[parser_name]
        family = FAMILIES[name] if name else None
    else:
        family = _family(template.replace('\\"', '"'))
        thinking = go_templates.thinking(template) if go else _thinking(template)
        if go:
            family = _go_family(template, family)
    if family and family.thinking:
        return Format(family.thinking, family.calls, family.framing, family.answer_open)
    if thinking:
        thinking = replace(thinking, switched=bool(_SWITCH.search(template)))
    return Format(thinking, family.calls, family.framing, family.answer_open) if family else Format(thinking)


def _family(template: str) -> Family | None:
    return next((family for family in FAMILIES.values() if all(sign in template for sign in family.signs)), None)


def _thinking(template: str) -> Thinking | None:
    return next((tags for tags in THINKING if tags.close in template), None)


def _go_family(template: str, known: Family | None) -> Family | None:
    """A Go template may teach a model other JSON than its family's, so what it prints comes first."""
    calls = go_templates.calls(template)
    if known is None:
        calls = calls or (Calls((Envelope(),)) if re.search(r"\.Tools\b", template) else None)
        return Family((), calls) if calls else None
    if calls is None or not any(isinstance(part, Envelope) for part in calls.parts):
        return known
    return known if calls.brackets and calls.brackets == known.calls.brackets else replace(known, calls=calls)

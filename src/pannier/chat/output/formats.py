"""Chooses a model's output format from its template, or from the parser that its Modelfile names."""

import re
from dataclasses import replace
from functools import lru_cache

from pannier.chat.output import go as go_templates
from pannier.chat.output.families import FAMILIES, PARSERS, THINKING, Family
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
    """A Go template is written by hand and may teach a model other markers than its family's."""
    calls = go_templates.calls(template)
    if calls and not (known and set(calls.triggers) & set(known.calls.triggers)):
        enveloped = any(isinstance(part, Envelope) for part in calls.parts)
        if not known or (enveloped and not (calls.brackets and known.calls.brackets)):
            return Family((), calls)
    if not known and re.search(r"\.Tools\b", template):
        return Family((), Calls((Envelope(),)))
    return known

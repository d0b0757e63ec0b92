"""What a stored model can do, as far as its files say."""

from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pannier.chat import budget
from pannier.chat.templates import choosing
from pannier.chat.templates.choosing import Source
from pannier.chat.templates.levels import Levels
from pannier.errors import InvalidRequestError
from pannier.settings import Settings
from pannier.store.model import StoredModel

_ORDER = ("completion", "embedding", "rerank", "vision", "audio", "tools", "thinking", "insert")
_POOLING_NONE, _POOLING_RANK = 0, 4
_INFILL_KEYS = ("tokenizer.ggml.fim_mid_token_id", "tokenizer.ggml.middle_token_id")


@dataclass(frozen=True, slots=True)
class Abilities:
    capabilities: frozenset[str]
    source: Source | None
    source_with_tools: Source | None  # some models have a second template for this
    architecture: str
    ranks: bool  # an embedding model that gives scores, not vectors


def capabilities(model: StoredModel, settings: Settings) -> list[str]:
    """In Ollama's words. Only what works here is listed, whatever the model's config claims."""
    return sorted(abilities(model, settings.go_template).capabilities, key=_ORDER.index)


def shown_template(model: StoredModel, settings: Settings) -> str:
    """The template that renders the model's chats."""
    source = abilities(model, settings.go_template).source
    return source.text if source else model.template or "{{ .Prompt }}"


def thinking(model: StoredModel, settings: Settings) -> dict[str, Any] | None:
    """The values that `think` takes, and its default. Blocks while the template is tried."""
    source = abilities(model, settings.go_template).source
    if not source or not source.format.thinking:
        return None
    levels = Levels()
    with suppress(InvalidRequestError):  # a model with a faulty template can still be shown
        levels = budget.call(source.load).levels
    return {"values": [False, *(levels.values or [True])], "default": levels.default or True}


@lru_cache(maxsize=1024)
def abilities(model: StoredModel, prefer_go: bool | None) -> Abilities:
    budget.leave_loop()
    header = model.header
    pooling = header.of_architecture("pooling_type", _POOLING_NONE)
    if pooling != _POOLING_NONE or not header.of_architecture("attention.causal", True):
        ranks = pooling == _POOLING_RANK
        return Abilities(frozenset({"rerank" if ranks else "embedding"}), None, None, header.architecture, ranks)
    plain = str(header.metadata.get("tokenizer.chat_template", ""))
    plain = choosing.with_trained_tools(plain, header.of_architecture("embedding_length"))
    for_tools = str(header.metadata.get("tokenizer.chat_template.tool_use", plain))
    source, with_tools = (choosing.choose(model, prefer_go, text) for text in (plain, for_tools))
    found = {"completion", *(choosing.abilities(with_tools) if with_tools else ())}
    found |= _senses(model)
    if ".Suffix" in (model.template or "") or any(key in header.metadata for key in _INFILL_KEYS):
        found.add("insert")
    return Abilities(frozenset(found), source or with_tools, with_tools, header.architecture, ranks=False)


def _senses(model: StoredModel) -> set[str]:
    if projector := model.projector_header:
        found = {kind for kind in ("vision", "audio") if projector.metadata.get(f"clip.has_{kind}_encoder")}
    else:
        found = {kind for kind in ("vision", "audio") if model.header.of_architecture(f"{kind}.block_count")}
    if model.header.architecture == "gemma3n":  # llama.cpp passes over its audio tower
        found.discard("audio")
    return found or ({"vision"} if projector else set())

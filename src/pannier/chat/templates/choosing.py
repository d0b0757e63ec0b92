"""Decides, by Ollama's rules, which template renders a model's prompts and which format its answers have."""

import re
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import resources
from typing import TYPE_CHECKING

from pannier.chat import budget
from pannier.chat.output import formats
from pannier.chat.output.formats import Format
from pannier.chat.templates.interface import Template
from pannier.chat.templates.jinja import JinjaTemplate
from pannier.engine.ipc.work import Facts
from pannier.errors import InvalidRequestError
from pannier.store.model import StoredModel

if TYPE_CHECKING:
    from pannier.chat.templates.go import GoTemplate

MAX_TEMPLATE_CHARS = 200_000

# By Ollama's name for a renderer: our template, the switches to set in it, and the parser that goes with it.
RENDERERS = {
    "qwen3.5": ("qwen3.5", "", "qwen3.5"),
    "qwen3.8": ("qwen3.5", "keeps_thinking has_levels", "qwen3.5"),
    "ornith": ("qwen3.5", "keeps_thinking", "ornith"),
    "qwen3-coder": ("qwen3-coder", "", "qwen3-coder"),
    "qwen3-vl-instruct": ("qwen3-vl", "", "qwen3-vl-instruct"),
    "qwen3-vl-thinking": ("qwen3-vl", "thinks", "qwen3-vl-thinking"),
    "gemma4-small": ("gemma4", "", "gemma4"),
    "gemma4-large": ("gemma4", "large", "gemma4"),
    "functiongemma": ("functiongemma", "", "functiongemma"),
    "glm-4.7": ("glm", "", "glm-4.7"),
    "glm-ocr": ("glm", "ocr", "glm-ocr"),
    "nemotron-3-nano": ("nemotron", "", "nemotron-3-nano"),
    "nemotron-3.5-nano": ("nemotron", "v35", "nemotron-3.5-nano"),
    "olmo3": ("olmo3", "", "olmo3"),
    "olmo3.1": ("olmo3", "named", "olmo3"),
    "olmo3-think": ("olmo3", "thinks named", "olmo3-think"),
    "olmo3-32b-think": ("olmo3", "thinks", "olmo3-think"),
    "lfm2": ("lfm2", "", "lfm2"),
    "lfm2-thinking": ("lfm2", "thinks", "lfm2-thinking"),
    "deepseek3.1": ("deepseek3.1", "", "deepseek3"),
    "cohere": ("cohere", "", "cohere"),
    "glimmer": ("glimmer", "", "glimmer"),
    "laguna": ("laguna", "", "laguna"),
    "poolside-v1": ("laguna", "compact", "poolside-v1"),
    "cogito": ("cogito", "", "cogito"),
}

_JINJA_SIGN = re.compile(r"\{%[-+]?\s*(for|if|set|macro)\b|\{\{[-+]?\s*(messages|bos_token)\b")
_GO_SIGN = re.compile(r"\{\{-?\s*(end\s*-?\}\}|\$?\.[A-Z])")
_GO_TOOL_RESULTS = re.compile(r'eq \.Role "tool"|tool_response|TOOL_RESULTS')
_JINJA_TOOL_RESULTS = re.compile(r"""tool_response|tool_results|ipython|==\s*['"]tool['"]""")


@dataclass(frozen=True, slots=True)
class Source:
    """A template's text, and the format of the answers to its prompts."""

    text: str
    is_go: bool
    format: Format

    def load(self, facts: Facts | None = None) -> Template:
        """Without the facts of a loaded model, the template can be checked and asked about, but lacks its tokens."""
        if self.is_go:
            return go_template(self.text)
        return jinja_template(self.text, facts.bos if facts else "", facts.eos if facts else "")


@lru_cache(maxsize=32)
def jinja_template(text: str, bos: str, eos: str) -> JinjaTemplate:
    budget.leave_loop()
    return JinjaTemplate(_within_limit(text), bos, eos)


@lru_cache(maxsize=32)
def go_template(text: str) -> GoTemplate:
    budget.leave_loop()
    from pannier.chat.templates.go import GoTemplate  # slow to import, and most models never need it

    return GoTemplate(_within_limit(text))


def _within_limit(text: str) -> str:
    if len(text) > MAX_TEMPLATE_CHARS:
        raise InvalidRequestError(f"the template has {len(text)} characters; the limit is {MAX_TEMPLATE_CHARS}")
    return text


def go_source(text: str, parser: str = "") -> Source:
    return Source(text, True, formats.choose(text, parser or None, go=True))


def jinja_source(text: str, parser: str = "") -> Source:
    return Source(text, False, formats.choose(text, parser or None))


def written_source(text: str, parser: str = "") -> Source:
    """A TEMPLATE, or a request's own, in whichever language it is."""
    is_jinja = _JINJA_SIGN.search(text) and not _GO_SIGN.search(text)
    return jinja_source(text, parser) if is_jinja else go_source(text, parser)


@lru_cache(maxsize=32)
def builtin(name: str, switches: str = "", parser: str = "") -> Source:
    text = resources.files(__package__).joinpath("builtin", f"{name}.jinja").read_text("utf-8")
    return jinja_source("".join(f"{{% set {switch} = true %}}" for switch in switches.split()) + text, parser)


def with_trained_tools(jinja_text: str, embedding_length: object) -> str:
    """SmolLM2's three sizes share a template without tools, though the largest was trained for them."""
    is_large_smollm2 = "named SmolLM" in jinja_text and "tools" not in jinja_text and embedding_length == 2048
    return builtin("smollm2").text if is_large_smollm2 else jinja_text


def choose(model: StoredModel, prefer_go: bool | None, jinja_text: str) -> Source | None:
    """None if the model has no template, or names a renderer that neither its file nor we have."""
    renderer, parser = model.config.renderer, _parser(model)
    written = written_source(model.template, parser) if model.template else None
    if written and not written.is_go:
        return written
    if renderer:
        return jinja_source(jinja_text, parser) if jinja_text else _for_renderer(model)
    if not written:
        return jinja_source(jinja_text, parser) if jinja_text else None
    if parser or prefer_go or not jinja_text:
        return written
    other = jinja_source(jinja_text)
    return other if prefer_go is False or _jinja_is_better(written, other) else written


def abilities(source: Source) -> set[str]:
    """Which of Ollama's capabilities the template gives."""
    takes_tools = ".Tools" in source.text if source.is_go else "tools" in source.text or "tool_call" in source.text
    evidence = {
        "tools": takes_tools and source.format.calls is not None,
        "thinking": source.format.thinking is not None,
        "insert": source.is_go and ".Suffix" in source.text,
    }
    return {name for name, present in evidence.items() if present}


def _parser(model: StoredModel) -> str:
    text = model.template or ""
    harmony = model.config.model_family in ("gptoss", "gpt-oss") and "<|start|>" in text and "<|end|>" in text
    return model.config.parser or ("harmony" if harmony else "")


def _for_renderer(model: StoredModel) -> Source | None:
    renderer = model.config.renderer
    if renderer == "gemma4":
        renderer = "gemma4-large" if _is_large_gemma(model.name.lower(), model.config.model_type) else "gemma4-small"
    if renderer not in RENDERERS:
        return None
    name, switches, parser = RENDERERS[renderer]
    return builtin(name, switches, model.config.parser or parser)


def _is_large_gemma(name: str, parameter_count: str) -> bool:
    if size := re.search("e[24]b|12b|26b|31b", name):
        return not size[0].startswith("e")
    billions = re.fullmatch(r"(\d+)(\.\d+)?B", parameter_count)
    return billions is not None and int(billions[1]) >= 12


def _jinja_is_better(go: Source, other: Source) -> bool:
    go_trip = ".Tools" in go.text and ".ToolCalls" in go.text and bool(_GO_TOOL_RESULTS.search(go.text))
    calls = "tool_calls" in other.text or "assistant_tool_call" in other.text
    jinja_trip = calls and bool(_JINJA_TOOL_RESULTS.search(other.text))
    of_go, of_jinja = abilities(go), abilities(other)
    if len(of_jinja) > len(of_go):
        return not go_trip or (jinja_trip and _takes_results(other))
    return of_jinja == of_go and "tools" in of_go and jinja_trip and not go_trip


def _takes_results(source: Source) -> bool:
    """Command R7B's template has a place for them, but only in a branch that a chat never reaches."""
    try:
        return budget.call(partial(jinja_template, source.text, "", "")).takes_results
    except InvalidRequestError:
        return False

"""How each coding agent is pointed at a server, by arguments and variables alone. A new agent is a row in AGENTS."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pannier.errors import PannierError

_MAX_OUTPUT_TOKENS = 32_000


@dataclass(frozen=True, slots=True)
class Target:
    """The server and the model that an agent is to use."""

    url: str
    key: str
    model: str
    context_tokens: int
    capabilities: frozenset[str]
    scratch: Path  # a folder that lasts as long as the agent runs
    environment: Mapping[str, str] = field(default_factory=dict)  # the user's

    @property
    def output_tokens(self) -> int:
        return min(self.context_tokens // 4, _MAX_OUTPUT_TOKENS)

    @property
    def input_tokens(self) -> int:
        return self.context_tokens - self.output_tokens


@dataclass(frozen=True, slots=True)
class Setup:
    """The key is never in `arguments`, which other users of the machine can see."""

    arguments: list[str]
    environment: dict[str, str]
    files: dict[Path, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Agent:
    install: str
    setup: Callable[[Target], Setup]
    needs_tools: bool = True


def _codex(target: Target) -> Setup:
    # Codex takes what is not TOML as text, so no value needs quotes, which Windows would mangle.
    settings = {
        "model_provider": "pannier",
        "model_providers.pannier.name": "Pannier",
        "model_providers.pannier.base_url": f"{target.url}/v1",
        "model_providers.pannier.wire_api": "responses",
        "model_providers.pannier.env_key": "PANNIER_API_KEY",
        "model_context_window": target.context_tokens,
        "web_search": "disabled",
    }
    if "vision" not in target.capabilities:
        settings["features.view_image"] = "false"
    overrides = [word for name, value in settings.items() for word in ("-c", f"{name}={value}")]
    return Setup([*overrides, "--model", target.model], {"PANNIER_API_KEY": target.key})


def _claude(target: Target) -> Setup:
    environment = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        "ANTHROPIC_API_KEY": "",
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in ("BEDROCK", "VERTEX", "FOUNDRY")},
        **{f"ANTHROPIC_DEFAULT_{size}_MODEL": target.model for size in ("OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_SUBAGENT_MODEL": target.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_tokens),
        "CLAUDE_CODE_AUTO_COMPACT_WINDOW": str(target.context_tokens),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output_tokens),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        # These two would change the prompt from turn to turn, and so miss the prefix cache.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": "0",
        "CLAUDE_CODE_TOTAL_TOKENS_REMINDER": "off",
    }
    return Setup(["--model", target.model], environment)


def _opencode(target: Target) -> Setup:
    model = {
        "name": target.model,
        "tool_call": True,
        "reasoning": "thinking" in target.capabilities,
        "modalities": {"input": ["text", "image"] if "vision" in target.capabilities else ["text"], "output": ["text"]},
        "limit": {"context": target.context_tokens, "output": target.output_tokens},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Pannier",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": "{env:PANNIER_API_KEY}"},
        "models": {target.model: model},
    }
    config = _json_object(target.environment, "OPENCODE_CONFIG_CONTENT")
    config |= dict.fromkeys(("model", "small_model"), f"pannier/{target.model}")
    config["provider"] = {"pannier": provider}
    return Setup([], {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "PANNIER_API_KEY": target.key})


def _json_object(environment: Mapping[str, str], name: str) -> dict[str, Any]:
    try:
        return {**json.loads(environment.get(name) or "{}")}
    except ValueError, TypeError:
        raise PannierError(f"{name} does not hold a JSON object; correct it or unset it") from None


def _copilot(target: Target) -> Setup:
    provider = {
        "TYPE": "openai",
        "BASE_URL": f"{target.url}/v1",
        "WIRE_API": "responses",
        "WIRE_MODEL": target.model,
        "BEARER_TOKEN": target.key,
        "MAX_PROMPT_TOKENS": str(target.input_tokens),
        "MAX_OUTPUT_TOKENS": str(target.output_tokens),
    }
    environment = {f"COPILOT_PROVIDER_{name}": value for name, value in provider.items()}
    return Setup([], environment | {"COPILOT_MODEL": target.model})


def _aider(target: Target) -> Setup:
    model, path = f"openai/{target.model}", target.scratch / "models.json"
    facts = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": target.input_tokens,
        "max_output_tokens": target.output_tokens,
        "supports_vision": "vision" in target.capabilities,
    }
    arguments = ["--model", model, "--openai-api-base", f"{target.url}/v1", "--model-metadata-file", str(path)]
    return Setup(arguments, {"AIDER_OPENAI_API_KEY": target.key}, {path: json.dumps({model: facts})})


AGENTS = {
    "codex": Agent("npm install -g @openai/codex", _codex),
    "claude": Agent("npm install -g @anthropic-ai/claude-code", _claude),
    "opencode": Agent("npm install -g opencode-ai", _opencode),
    "copilot": Agent("npm install -g @github/copilot", _copilot),
    "aider": Agent("uv tool install aider-chat", _aider, needs_tools=False),
}

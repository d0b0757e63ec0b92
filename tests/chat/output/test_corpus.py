"""The parser against the outputs that the `canitoolcall` package collects from other engines and real templates."""

import json
import re
from pathlib import Path

from canitoolcall.fixtures import load_families, load_fixtures
from hypothesis import given, settings
from hypothesis import strategies as st

from pannier.chat.output.families import THINK, THINKING
from pannier.chat.request import Tool
from tests.support.output import family_format, parse

FIXTURES = load_fixtures()
CORPUS_FAMILIES = load_families()

# The corpus names a model's variant where a server would have its template. The first prefix that fits wins.
ROWS = {
    "gpt-oss": "harmony",
    "llama3": "llama-3",
    "llama4": "llama-4",
    "v3": "mistral-v3",
    "v1": "mistral",
    "devstral": "mistral",
    "gemma4": "gemma4",
    "qwen3-coder": "qwen-xml",
    "qwen3.": "qwen-xml",
    "qwen3-": "hermes",
    "deepseek-v31": "deepseek-v3.1",
    "deepseek-v32": "deepseek-v3.2",
    "deepseek-v3": "deepseek-v3",
    "deepseek-v41": "deepseek-v4.1",
    "deepseek-v4": "deepseek-v4",
    "glm45": "glm-4.5",
    "glm": "glm-4.7",
    "kimi-k2": "kimi-k2",
    "kimi-k3": "kimi-k3",
}
TAGS = {"v13-think": "[/THINK]", "gemma4": "<channel|>"}


def replay(fixture, pieces):
    model = CORPUS_FAMILIES[fixture.family].reference_for(fixture.reference_model)
    row = next(row for prefix, row in ROWS.items() if model.variant.startswith(prefix))
    thinking = next((tags for tags in THINKING if tags.close == TAGS.get(model.variant)), THINK)
    functions = [tool["function"] for tool in fixture.tools]
    tools = [Tool(function["name"], parameters=function.get("parameters", {})) for function in functions]
    prompt = model.default_generation_prompt if fixture.generation_prompt is None else fixture.generation_prompt
    return parse(family_format(row, thinking), pieces, tools, prompt or "")


def passes(fixture):
    """Judge by the corpus's soft policy: exact calls, and texts that are equal but for their outer whitespace."""
    got = replay(fixture, fixture.raw_output)
    if fixture.expected is None:
        accepted = fixture.expected_error.accept
        return not got.calls and ("no_tool_calls" in accepted or got.content.strip() == fixture.raw_output.strip())
    expected = fixture.expected
    calls = [(call.name, call.arguments) for call in expected.tool_calls]
    return (
        got.content.strip() == (expected.content or "").strip()
        and got.thinking.strip() == (expected.reasoning_content or "").strip()
        and canonical(got.calls) == canonical(calls)
    )


def canonical(calls):
    """Keep 1 and true apart, but not 1 and 1.0."""
    return json.dumps(json.loads(json.dumps(calls), parse_int=float), sort_keys=True)


def test_nineteen_in_twenty_pass_and_the_manual_lists_the_rest():
    failing = {fixture.id for fixture in FIXTURES if not passes(fixture)}
    manual = (Path(__file__).parents[3] / "docs" / "tools.md").read_text(encoding="utf-8")

    assert len(failing) <= 0.05 * len(FIXTURES)
    assert failing == set(re.findall(r"`([\w.-]+/[\w.-]+)`", manual)) & {fixture.id for fixture in FIXTURES}
    assert f"{len(FIXTURES) - len(failing)} of the {len(FIXTURES)}" in manual


def test_every_output_parses_the_same_character_by_character():
    for fixture in FIXTURES:
        assert replay(fixture, list(fixture.raw_output)) == replay(fixture, fixture.raw_output), fixture.id


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.integers(0, len(FIXTURES) - 1), st.randoms(use_true_random=True))
def test_damaged_output_parses_the_same_wherever_it_is_split(index, random):
    fixture = FIXTURES[index]
    text = fixture.raw_output
    start, end = (random.randint(0, len(text)) for _ in range(2))
    text = text[:start] + text[end:]  # cuts a stretch out, or repeats one
    cuts = sorted(random.randint(0, len(text)) for _ in range(random.randint(1, 40)))
    pieces = [text[low:high] for low, high in zip([0, *cuts], [*cuts, len(text)], strict=True)]

    assert replay(fixture, pieces) == replay(fixture, text)

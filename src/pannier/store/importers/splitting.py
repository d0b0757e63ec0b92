"""Recognises how tokenizer.json normalises and splits text, since llama.cpp knows each way only by a name.

A near miss would load and answer, a little worse, so anything that is not matched exactly is refused.
"""

import base64
from contextlib import suppress
from typing import Any

from pannier.errors import InvalidRequestError
from pannier.store.importers.checkpoint import USE_GGUF

Step = dict[str, Any]

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _SYMBOLS + r"[\r\n]*", _SPACES])
QWEN2 = "|".join([_CONTRACTIONS, _LEAD + r"\p{L}+", r"\p{N}", _SYMBOLS + r"[\r\n]*", _SPACES])
TEKKEN = "|".join(
    [f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*", r"\p{N}", _SYMBOLS + r"[\r\n/]*", _SPACES]
)

_GPT2_SPLIT = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def _split(regex: str) -> list[Step]:
    return [{"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False}, _BYTES]


def _metaspace(scheme: str) -> list[Step]:
    return [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}]


# llama.cpp's name, the steps, and whether a word that is in the vocabulary bypasses the merges.
_BYTE_LEVEL: list[tuple[str, list[Step], bool]] = [
    ("gpt-2", [_GPT2_SPLIT], False),
    ("smollm", [{"type": "Digits", "individual_digits": True}, _GPT2_SPLIT], False),
    ("llama-bpe", _split(LLAMA3), True),
    ("smaug-bpe", _split(LLAMA3), False),
    ("qwen2", _split(QWEN2), False),
    ("qwen2", [{"type": "NFC"}, *_split(QWEN2)], False),
    ("tekken", _split(TEKKEN), True),
]
# When a space is put before the text, and the steps.
_SENTENCE_PIECE: list[tuple[str, list[Step]]] = [
    ("always", [{"type": "Prepend", "prepend": "▁"}, _MARK_SPACES]),
    ("never", [_MARK_SPACES]),
    ("never", [_MARK_SPACES, {"type": "Split", "pattern": {"String": " "}}]),  # no space is left to split at
    *((scheme, _metaspace(scheme)) for scheme in ("always", "first", "never")),
]
_CHARSMAP: Step = {"type": "Precompiled"}
_RUNS: Step = {"type": "Replace", "pattern": {"Regex": " {2,}"}}
# The ways in which versions of transformers have spelled SentencePiece's treatment of spaces.
_UNIGRAM: list[list[Step]] = [
    [_CHARSMAP, *collapse, {"type": "Metaspace", "replacement": "▁", **prefix}]
    for collapse in (
        [{"type": "WhitespaceSplit"}],
        [_RUNS | {"content": " "}],
        [_RUNS | {"content": " "}, {"type": "WhitespaceSplit"}],
        [{"type": "Strip", "strip_right": True}, _RUNS | {"content": "▁"}],
    )
    for prefix in ({"add_prefix_space": True}, {"prepend_scheme": "always"})
]
_WORD_PIECE: list[Step] = [
    {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True},
    {"type": "BertPreTokenizer"},
]


def flatten(step: Step | None) -> list[Step]:
    """The steps of a normaliser, pre-tokenizer or post-processor, with sequences opened."""
    if step is None:
        return []
    nested = step.get("normalizers", step.get("pretokenizers", step.get("processors")))
    if not isinstance(nested, list):
        return [step]
    return [leaf for inner in nested if isinstance(inner, dict) for leaf in flatten(inner)]


def byte_level_name(steps: list[Step], ignore_merges: bool) -> str:
    for name, expected, ignores in _BYTE_LEVEL:
        if _matches(steps, expected) and ignore_merges == ignores:
            return name
    raise _unknown(steps)


def space_prefix(steps: list[Step]) -> str:
    """Where a SentencePiece tokenizer adds a space: "always" after a special token, at the "first" text, or "never"."""
    for scheme, expected in _SENTENCE_PIECE:
        if _matches(steps, expected):
            return scheme
    raise _unknown(steps)


def charsmap(steps: list[Step]) -> bytes:
    """The table by which a Unigram tokenizer normalises text."""
    if any(_matches(steps, expected) for expected in _UNIGRAM):
        with suppress(ValueError, TypeError):
            if table := base64.b64decode(steps[0].get("precompiled_charsmap", ""), validate=True):
                return table
    raise _unknown(steps)


def word_piece_folding(steps: list[Step]) -> tuple[bool, bool]:
    """Whether the text is put in lower case, and whether it loses its accents."""
    if not _matches(steps, _WORD_PIECE):
        raise _unknown(steps)
    lowercase, strip_accents = bool(steps[0].get("lowercase")), steps[0].get("strip_accents")
    return lowercase, lowercase if strip_accents is None else bool(strip_accents)


def _matches(steps: list[Step], expected: list[Step]) -> bool:
    return len(steps) == len(expected) and all(
        step.get(key) == value for step, wanted in zip(steps, expected, strict=True) for key, value in wanted.items()
    )


def _unknown(steps: list[Step]) -> InvalidRequestError:
    names = ", then ".join(str(step.get("type")) for step in steps)[:200] or "not at all"
    return InvalidRequestError(f"tokenizer.json splits text in a way that cannot be imported ({names}); {USE_GGUF}")

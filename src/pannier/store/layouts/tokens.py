"""Repairs of a vocabulary. Ollama's engine has in its code much that llama.cpp reads from the file."""

import base64
import re

from pannier.store.header import Header
from pannier.store.layouts.rewrite import Rewrite

MODEL, PRE, CHARSMAP = "tokenizer.ggml.model", "tokenizer.ggml.pre", "tokenizer.ggml.precompiled_charsmap"

_TOKENS, _TYPES, _SCORES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type", "tokenizer.ggml.scores"
_BOS = "tokenizer.ggml.bos_token_id"
_CONTROL, _BYTE = 3, 6  # token types
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_LLAMA3_END_OF_TEXT, _LLAMA3_END_OF_TURN = 128001, 128009


def fit_gemma(rewrite: Rewrite) -> None:
    """As many tokens as there are embeddings, each with its true type, and no space before the text."""
    rows = rewrite.tensors["token_embd.weight"].shape[1]
    arrays = {key: rewrite.source.array(key)[:rows] for key in (_TOKENS, _TYPES, _SCORES)}
    for index, token in enumerate(arrays[_TOKENS]):
        if token in ("<start_of_image>", "<end_of_image>"):  # llama.cpp puts them around an image as text
            arrays[_TYPES][index] = _CONTROL
        elif _BYTE_TOKEN.fullmatch(token):  # or llama.cpp prints the token's name in place of its byte
            arrays[_TYPES][index] = _BYTE
    rewrite.keys |= arrays
    rewrite.keys.setdefault("tokenizer.ggml.add_space_prefix", False)


def merge_by_pairs(rewrite: Rewrite) -> None:
    """Gemma's tokenizer by its merges, not its scores. llama.cpp then aborts unless a token opens each text."""
    rewrite.keys[MODEL] = "gemma4"
    if _BOS not in rewrite.keys:
        rewrite.keys[_BOS] = rewrite.source.array(_TOKENS).index("<bos>")


def name_endings(rewrite: Rewrite) -> None:
    """Ollama lists the tokens that end an answer. llama.cpp has a key for each of three."""
    first = rewrite.source.metadata.get("tokenizer.ggml.eos_token_id")
    others = [token for token in rewrite.source.array("tokenizer.ggml.eos_token_ids") if token != first]
    for role, token in zip(("eot", "eom"), others, strict=False):
        rewrite.keys.setdefault(f"tokenizer.ggml.{role}_token_id", token)


def default_pre_tokenizer(rewrite: Rewrite, name: str) -> None:
    if _lacks_pre_tokenizer(rewrite.source):
        rewrite.keys[PRE] = name


def decode_charsmap(source: Header) -> Rewrite:
    """The table that normalises text is spelled out in base64, one string for each letter."""
    rewrite = Rewrite.of_text(source)
    rewrite.keys[CHARSMAP] = base64.b64decode("".join(source.array(CHARSMAP)), validate=True)
    return rewrite


def llama3_overrides(source: Header) -> dict[str, int | str]:
    """Early Llama 3 files load, but split text by GPT-2's rules and name the wrong end token."""
    overrides: dict[str, int | str] = {}
    if _lacks_pre_tokenizer(source):
        overrides[PRE] = "llama-bpe"
    if source.metadata.get("tokenizer.ggml.eos_token_id", _LLAMA3_END_OF_TEXT) == _LLAMA3_END_OF_TEXT:
        overrides |= dict.fromkeys(("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id"), _LLAMA3_END_OF_TURN)
    may_be_llama3 = source.architecture == "llama" and len(source.metadata.get(_TOKENS, ())) > _LLAMA3_END_OF_TURN
    return (
        overrides if overrides and may_be_llama3 and source.array(_TOKENS)[_LLAMA3_END_OF_TURN] == "<|eot_id|>" else {}
    )


def _lacks_pre_tokenizer(source: Header) -> bool:
    return source.metadata.get(PRE, "") in ("", "default")

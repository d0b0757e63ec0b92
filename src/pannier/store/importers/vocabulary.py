"""tokenizer.json and its companions as GGUF metadata: the tokens, the special ones, and the chat template."""

import re
from collections import Counter
from typing import Annotated, Any, Literal

from gguf import TokenType
from msgspec import Meta, Struct

from pannier.errors import InvalidRequestError
from pannier.store.importers import splitting
from pannier.store.importers.checkpoint import USE_GGUF, Checkpoint, parse
from pannier.store.importers.splitting import Step

Id = Annotated[int, Meta(ge=0)]

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_NEVER = -1e4  # the score of a token that only pads the table
# The role's name in tokenizer_config.json, and in GGUF (which has the spelling mistake).
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}


class _Added(Struct):
    id: Id
    content: str
    special: bool = False


class _Model(Struct):
    vocab: dict[str, Id] | list[tuple[str, float]]  # Unigram lists each token with its score
    type: Literal["BPE", "WordPiece", "Unigram"] | None = None  # old files leave it out
    unk_id: Id | None = None
    merges: list[str | tuple[str, str]] = []
    unk_token: str | None = None
    byte_fallback: bool = False
    ignore_merges: bool = False
    continuing_subword_prefix: str | None = None


class _Tokenizer(Struct):
    model: _Model
    added_tokens: list[_Added] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None


class _Template(Struct):
    single: list[dict[str, dict[str, Any]]]
    pair: list[Any] = []


class _NamedTemplate(Struct):
    name: str
    template: str


class _Chat(Struct):
    chat_template: str | list[_NamedTemplate] | None = None


class _Generation(Struct):
    eos_token_id: Id | list[Id] | None = None


def describe(checkpoint: Checkpoint, size: int, *, generates: bool) -> dict[str, Any]:
    """The metadata of a vocabulary for a model with `size` rows of embeddings."""
    tokenizer = checkpoint.read("tokenizer.json", _Tokenizer)
    tokens, types = _tokens(tokenizer, size)
    keys = _special_tokens(checkpoint, tokenizer, tokens, generates)
    steps = splitting.flatten(tokenizer.normalizer) + splitting.flatten(tokenizer.pre_tokenizer)
    if isinstance(tokenizer.model.vocab, list):
        keys |= _unigram(tokenizer, tokenizer.model.vocab, steps, tokens)
    elif tokenizer.model.type == "WordPiece" or not (tokenizer.model.type or tokenizer.model.merges):
        keys |= _word_piece(tokenizer.model, steps, tokens, types)
    elif tokenizer.model.byte_fallback:
        keys |= _sentence_piece(tokenizer.model, steps, tokens, types)
    else:
        name = splitting.byte_level_name(steps, tokenizer.model.ignore_merges)
        keys |= {"model": "gpt2", "pre": name, "tokens": tokens, "merges": _merges(tokenizer.model)}
        keys["normalizer.nfc"] = steps[0]["type"] == "NFC"
    if keys["model"] == "gemma4" and not keys["add_bos_token"]:  # llama.cpp would add one all the same
        raise InvalidRequestError(
            f"a Metaspace tokenizer that puts no token before a text cannot be imported; {USE_GGUF}"
        )
    keys["token_type"] = types
    text, count = Counter(keys["tokens"]).most_common(1)[0]
    if count > 1:  # llama.cpp would abort
        raise InvalidRequestError(f"tokenizer.json gives the token {text[:100]!r} {count} ids; each must have one")
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (
        _chat_templates(checkpoint) if generates else {}
    )


def _tokens(tokenizer: _Tokenizer, size: int) -> tuple[list[str], list[TokenType]]:
    vocab = tokenizer.model.vocab
    ids = vocab if isinstance(vocab, dict) else {text: index for index, (text, _) in enumerate(vocab)}
    if (needed := max(ids.values(), default=size) + 1) > size:
        raise InvalidRequestError(
            f"tokenizer.json has {needed} tokens but the model has {size}; they do not belong together"
        )
    # Embedding tables are often padded to a round size, and a token may be added that the model never got a row for.
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for text, index in ids.items():
        tokens[index], types[index] = text, TokenType.NORMAL
    for added in tokenizer.added_tokens:
        if added.id < size:
            tokens[added.id] = added.content
            types[added.id] = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
    return tokens, types


def _merges(model: _Model) -> list[str]:
    if not model.merges:
        raise InvalidRequestError("tokenizer.json has no merges; save the tokenizer again with transformers")
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in model.merges]


def _word_piece(model: _Model, steps: list[Step], tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    lowercase, strip_accents = splitting.word_piece_folding(steps)
    inside = model.continuing_subword_prefix or "##"
    # WordPiece marks the pieces that continue a word; llama.cpp marks those that begin one.
    respelled = [
        text if kind != TokenType.NORMAL else text.removeprefix(inside) if text.startswith(inside) else f"▁{text}"
        for text, kind in zip(tokens, types, strict=True)
    ]
    return {
        "model": "bert",
        "tokens": respelled,
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": strip_accents,
    }


def _unigram(
    tokenizer: _Tokenizer, scored: list[tuple[str, float]], steps: list[Step], tokens: list[str]
) -> dict[str, Any]:
    unknown = tokenizer.model.unk_id
    if tokenizer.model.byte_fallback or unknown is None or unknown >= len(scored):
        raise InvalidRequestError(
            f"a Unigram tokenizer can be imported only if it reads unknown letters as one unknown token; {USE_GGUF}"
        )
    return {
        "model": "t5",
        "tokens": tokens,
        "scores": [score for _, score in scored] + [_NEVER] * (len(tokens) - len(scored)),
        "precompiled_charsmap": splitting.charsmap(steps),
        "unknown_token_id": unknown,
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        "add_sep_token": _doubles_separator(tokenizer.post_processor),
    }


def _doubles_separator(post_processor: Step | None) -> bool:
    """Whether two tokens stand between the texts of a pair, as in RoBERTa."""
    return any(
        step.get("type") == "RobertaProcessing"
        or (step.get("type") == "TemplateProcessing" and len(parse(step, _Template, "tokenizer.json").pair) == 6)
        for step in splitting.flatten(post_processor)
    )


def _sentence_piece(model: _Model, steps: list[Step], tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    """Also corrects `types`."""
    for index, text in enumerate(tokens):
        if _BYTE_TOKEN.fullmatch(text):
            types[index] = TokenType.BYTE
        elif types[index] == TokenType.USER_DEFINED and "▁" in text:
            types[index] = TokenType.NORMAL  # or llama.cpp would print the mark instead of a space
    scheme, merges = splitting.space_prefix(steps), _merges(model)
    if scheme == "first":  # llama.cpp honours this only in its BPE over marked spaces, which bears Gemma's name
        return {"model": "gemma4", "tokens": tokens, "merges": merges, "metaspace.prepend_scheme": scheme}
    # llama.cpp joins the pair whose result scores highest, so an earlier merge gets a higher score.
    ranks = {merge.replace(" ", ""): rank for rank, merge in reversed(list(enumerate(merges)))}
    scores = [-float(ranks.get(text, len(merges))) for text in tokens]
    return {"model": "llama", "tokens": tokens, "scores": scores, "add_space_prefix": scheme == "always"}


def _special_tokens(
    checkpoint: Checkpoint, tokenizer: _Tokenizer, tokens: list[str], generates: bool
) -> dict[str, Any]:
    named = checkpoint.read_optional("special_tokens_map.json", dict[str, Any])
    named |= checkpoint.read_optional("tokenizer_config.json", dict[str, Any])
    spellings = {role: named.get(f"{name}_token") for name, role in _ROLES.items()}
    spellings = {role: text.get("content") if isinstance(text, dict) else text for role, text in spellings.items()}
    opening, closing = _wrapping(tokenizer.post_processor)
    closing = None if generates else closing  # a prompt is to be continued
    certain = {"unknown": tokenizer.model.unk_token, "bos": opening, "eos": closing, "seperator": closing}
    spellings |= {role: text for role, text in certain.items() if text}
    ids = {role: tokens.index(text) for role, text in spellings.items() if text in tokens}
    if generates:
        ids |= zip(("eos", "eot", "eom"), _endings(checkpoint, ids.get("eos"), len(tokens)), strict=False)
    flags = {"add_bos_token": opening in tokens, "add_eos_token": closing in tokens}
    return {f"{role}_token_id": index for role, index in ids.items()} | flags


def _wrapping(post_processor: Step | None) -> tuple[str | None, str | None]:
    """The tokens that are put before and after a text."""
    for step in splitting.flatten(post_processor):
        if step.get("type") == "TemplateProcessing":
            parts = parse(step, _Template, "tokenizer.json").single
            match [part.get("SpecialToken", {}).get("id") for part in parts]:
                case [None]:
                    return None, None
                case [opening, None]:
                    return opening, None
                case [None, closing]:
                    return None, closing
                case [opening, None, closing]:
                    return opening, closing
            raise InvalidRequestError(
                f"tokenizer.json puts several tokens around a text, which cannot be imported; {USE_GGUF}"
            )
        match step:
            case {"cls": [str(opening), _], "sep": [str(closing), _]}:
                return opening, closing
    return None, None


def _endings(checkpoint: Checkpoint, eos: int | None, size: int) -> list[int]:
    """Every token that ends an answer, the tokenizer's own first."""
    listed = checkpoint.read_optional("generation_config.json", _Generation).eos_token_id
    if listed is None:
        listed = parse(checkpoint.config, _Generation, "config.json").eos_token_id
    candidates = [eos, *listed] if isinstance(listed, list) else [eos, listed]
    return [index for index in dict.fromkeys(candidates) if index is not None and index < size]


def _chat_templates(checkpoint: Checkpoint) -> dict[str, str]:
    if checkpoint.has("chat_template.jinja"):
        return {"tokenizer.chat_template": checkpoint.read_text("chat_template.jinja")}
    file = "chat_template.json" if checkpoint.has("chat_template.json") else "tokenizer_config.json"
    found = checkpoint.read_optional(file, _Chat).chat_template or []
    if isinstance(found, str):
        return {"tokenizer.chat_template": found}
    return {f"tokenizer.chat_template.{each.name}".removesuffix(".default"): each.template for each in found}

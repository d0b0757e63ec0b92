"""How each layout's language model differs from what upstream llama.cpp reads."""

from pannier.store.header import Header
from pannier.store.layouts.draft import Draft

_PRE, _TOKENS, _TYPES = "tokenizer.ggml.pre", "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_CONTROL = 3  # a token type
_LLAMA3_END_OF_TEXT, _LLAMA3_END_OF_TURN = 128001, 128009


def gemma3(source: Header) -> Draft:
    draft, old = Draft.of_text(source), source.of_architecture
    draft.default(
        {
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": old("rope.global.freq_base", 1e6),
            "rope.freq_base_swa": old("rope.local.freq_base", 1e4),
        }
    )
    if old("context_length") >= 131072:  # 4B and up; Ollama has the factor in its code
        draft.default({"rope.scaling.type": "linear", "rope.scaling.factor": 8.0})
    draft.keys.setdefault("tokenizer.ggml.add_space_prefix", False)
    rows = draft.tensors["token_embd.weight"].shape[1]
    arrays = {key: source.array(key)[:rows] for key in (_TOKENS, _TYPES, "tokenizer.ggml.scores")}
    for index, token in enumerate(arrays[_TOKENS]):
        if token in ("<start_of_image>", "<end_of_image>"):  # llama.cpp puts them around an image as text
            arrays[_TYPES][index] = _CONTROL
    draft.keys |= arrays
    return draft


def qwen35(source: Header) -> Draft:
    draft = Draft.of_text(source)
    if isinstance(counts := source.of_architecture("attention.head_count_kv"), list):
        draft.set({"attention.head_count_kv": max(counts)})
        draft.default({"attention.recurrent_layers": [count == 0 for count in counts]})
    _set_rope_sections(draft, source.of_architecture("rope.dimension_sections", [11, 11, 10]))
    draft.rename({r"\.ssm_dt$": ".ssm_dt.bias"})
    draft.tensors = {name: piece for name, piece in draft.tensors.items() if not name.startswith("mtp.")}
    return draft


def gptoss(source: Header) -> Draft:
    draft = Draft.of_text(source, "gpt-oss")
    draft.default({"rope.scaling.type": "yarn"})
    draft.keys[_PRE] = "gpt-4o"
    draft.rename(
        {
            r"\.attn_out\.": ".attn_output.",
            r"\.attn_sinks$": ".attn_sinks.weight",
            r"\.ffn_norm\.": ".post_attention_norm.",
        }
    )
    _default_expert_width(draft)
    return draft


def mistral3(source: Header) -> Draft:
    draft, old = Draft.of_text(source), source.of_architecture
    draft.default(
        {
            "rope.scaling.yarn_beta_fast": old("rope.scaling.beta_fast") or None,
            "rope.scaling.yarn_beta_slow": old("rope.scaling.beta_slow") or None,
            "rope.scaling.yarn_log_multiplier": old("rope.scaling.mscale_all_dim"),
            "attention.temperature_scale": old("rope.scaling_beta"),
        }
    )
    if old("rope.scaling.type") in ("", "default"):  # llama.cpp aborts on these
        draft.set({"rope.scaling.type": "none"})
    _default_pre_tokenizer(draft, "tekken")
    return draft


def qwen25vl(source: Header) -> Draft:
    draft = Draft.of_text(source, "qwen2vl")
    _set_rope_sections(draft, source.of_architecture("rope.mrope_section", [16, 24, 24]))
    _default_pre_tokenizer(draft, "qwen2")
    return draft


def qwen3vl(source: Header) -> Draft:
    draft = Draft.of_text(source)
    _set_rope_sections(draft, source.of_architecture("rope.mrope_section", [24, 20, 20]))
    draft.default({"n_deepstack_layers": len(source.of_architecture("vision.deepstack_visual_indexes", []))})
    if source.architecture == "qwen3vlmoe":
        _default_expert_width(draft)
    _default_pre_tokenizer(draft, "qwen2")
    return draft


def llama3_overrides(source: Header) -> dict[str, int | str]:
    """Early Llama 3 files load, but split text by GPT-2's rules and name the wrong end token."""
    overrides: dict[str, int | str] = {}
    if _lacks_pre_tokenizer(source):
        overrides[_PRE] = "llama-bpe"
    if source.metadata.get("tokenizer.ggml.eos_token_id", _LLAMA3_END_OF_TEXT) == _LLAMA3_END_OF_TEXT:
        overrides |= dict.fromkeys(("tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id"), _LLAMA3_END_OF_TURN)
    may_be_llama3 = source.architecture == "llama" and len(source.metadata.get(_TOKENS, ())) > _LLAMA3_END_OF_TURN
    return (
        overrides if overrides and may_be_llama3 and source.array(_TOKENS)[_LLAMA3_END_OF_TURN] == "<|eot_id|>" else {}
    )


def _set_rope_sections(draft: Draft, sections: list[int]) -> None:
    draft.set({"rope.dimension_sections": [*sections, 0][:4]})


def _default_expert_width(draft: Draft) -> None:
    draft.default({"expert_feed_forward_length": draft.tensors["blk.0.ffn_gate_exps.weight"].shape[1]})


def _default_pre_tokenizer(draft: Draft, name: str) -> None:
    if _lacks_pre_tokenizer(draft.source):
        draft.keys[_PRE] = name


def _lacks_pre_tokenizer(source: Header) -> bool:
    """Ollama's engine has each model's pattern in its code, so its converter often leaves the key at `default`."""
    return source.metadata.get(_PRE, "") in ("", "default")

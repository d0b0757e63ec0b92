"""How each layout's language model differs from what upstream llama.cpp reads."""

from pannier.store.header import Header
from pannier.store.layouts.rewrite import Rewrite

_PRE, _TOKENS, _TYPES = "tokenizer.ggml.pre", "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
_CONTROL = 3  # a token type
_LLAMA3_END_OF_TEXT, _LLAMA3_END_OF_TURN = 128001, 128009


def gemma3(source: Header) -> Rewrite:
    rewrite, old = Rewrite.of_text(source), source.of_architecture
    rewrite.default(
        {
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": old("rope.global.freq_base", 1e6),
            "rope.freq_base_swa": old("rope.local.freq_base", 1e4),
        }
    )
    if old("context_length") >= 131072:  # 4B and up; Ollama has the factor in its code
        rewrite.default({"rope.scaling.type": "linear", "rope.scaling.factor": 8.0})
    rewrite.keys.setdefault("tokenizer.ggml.add_space_prefix", False)
    rows = rewrite.tensors["token_embd.weight"].shape[1]
    arrays = {key: source.array(key)[:rows] for key in (_TOKENS, _TYPES, "tokenizer.ggml.scores")}
    for index, token in enumerate(arrays[_TOKENS]):
        if token in ("<start_of_image>", "<end_of_image>"):  # llama.cpp puts them around an image as text
            arrays[_TYPES][index] = _CONTROL
    rewrite.keys |= arrays
    return rewrite


def qwen35(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source)
    if isinstance(counts := source.of_architecture("attention.head_count_kv"), list):
        rewrite.set({"attention.head_count_kv": max(counts)})
        rewrite.default({"attention.recurrent_layers": [count == 0 for count in counts]})
    _set_rope_sections(rewrite, source.of_architecture("rope.dimension_sections", [11, 11, 10]))
    rewrite.rename({r"\.ssm_dt$": ".ssm_dt.bias"})
    rewrite.tensors = {name: piece for name, piece in rewrite.tensors.items() if not name.startswith("mtp.")}
    return rewrite


def gptoss(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source, "gpt-oss")
    rewrite.default({"rope.scaling.type": "yarn"})
    rewrite.keys[_PRE] = "gpt-4o"
    rewrite.rename(
        {
            r"\.attn_out\.": ".attn_output.",
            r"\.attn_sinks$": ".attn_sinks.weight",
            r"\.ffn_norm\.": ".post_attention_norm.",
        }
    )
    _default_expert_width(rewrite)
    return rewrite


def mistral3(source: Header) -> Rewrite:
    rewrite, old = Rewrite.of_text(source), source.of_architecture
    rewrite.default(
        {
            "rope.scaling.yarn_beta_fast": old("rope.scaling.beta_fast") or None,
            "rope.scaling.yarn_beta_slow": old("rope.scaling.beta_slow") or None,
            "rope.scaling.yarn_log_multiplier": old("rope.scaling.mscale_all_dim"),
            "attention.temperature_scale": old("rope.scaling_beta"),
        }
    )
    if old("rope.scaling.type") in ("", "default"):  # llama.cpp aborts on these
        rewrite.set({"rope.scaling.type": "none"})
    _default_pre_tokenizer(rewrite, "tekken")
    return rewrite


def qwen25vl(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source, "qwen2vl")
    _set_rope_sections(rewrite, source.of_architecture("rope.mrope_section", [16, 24, 24]))
    _default_pre_tokenizer(rewrite, "qwen2")
    return rewrite


def qwen3vl(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source)
    _set_rope_sections(rewrite, source.of_architecture("rope.mrope_section", [24, 20, 20]))
    rewrite.default({"n_deepstack_layers": len(source.of_architecture("vision.deepstack_visual_indexes", []))})
    if source.architecture == "qwen3vlmoe":
        _default_expert_width(rewrite)
    _default_pre_tokenizer(rewrite, "qwen2")
    return rewrite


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


def _set_rope_sections(rewrite: Rewrite, sections: list[int]) -> None:
    rewrite.set({"rope.dimension_sections": [*sections, 0][:4]})


def _default_expert_width(rewrite: Rewrite) -> None:
    rewrite.default({"expert_feed_forward_length": rewrite.tensors["blk.0.ffn_gate_exps.weight"].shape[1]})


def _default_pre_tokenizer(rewrite: Rewrite, name: str) -> None:
    if _lacks_pre_tokenizer(rewrite.source):
        rewrite.keys[_PRE] = name


def _lacks_pre_tokenizer(source: Header) -> bool:
    """Ollama's engine has each model's pattern in its code, so its converter often leaves the key at `default`."""
    return source.metadata.get(_PRE, "") in ("", "default")

"""How each layout's language model differs from what upstream llama.cpp reads."""

from pannier.store.header import Header
from pannier.store.layouts import heads, tokens
from pannier.store.layouts.rewrite import Rewrite, first_rows


def gemma3(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source)
    _default_gemma3_keys(rewrite)
    if source.of_architecture("context_length") >= 131072:  # 4B and up; Ollama has the factor in its code
        rewrite.default({"rope.scaling.type": "linear", "rope.scaling.factor": 8.0})
    tokens.fit_gemma(rewrite)
    return rewrite


def embeddinggemma(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source, "gemma-embedding")
    for key in ("attention.causal", "attention.sliding_window_pattern"):  # llama.cpp knows both
        rewrite.keys.pop(f"gemma-embedding.{key}", None)
    rewrite.rename({r"^dense\.0": "dense_2", r"^dense\.1": "dense_3", r"^norm\.": "output_norm."})
    for layer in ("dense_2", "dense_3"):
        inputs, outputs = rewrite.tensors[f"{layer}.weight"].shape
        rewrite.set({f"{layer}_feat_in": inputs, f"{layer}_feat_out": outputs})
    _default_gemma3_keys(rewrite)
    tokens.fit_gemma(rewrite)
    return rewrite


def gemma3n(source: Header) -> Rewrite:
    rewrite, old = Rewrite.of_text(source), source.of_architecture
    rewrite.default(
        {
            "attention.key_length": old("head_dim"),
            "attention.value_length": old("head_dim"),
            "rope.freq_base_swa": old("rope.freq_base_local"),
        }
    )
    # The tokens past those of the per-layer embeddings stand for images and audio, which these files cannot read.
    rows = rewrite.tensors["per_layer_token_embd.weight"].shape[1]
    rewrite.tensors["token_embd.weight"] = first_rows(rewrite.tensors["token_embd.weight"].sources[0], rows)
    if source.metadata.get(tokens.MODEL) == "gpt2":  # made from tokenizer.json: it has merges, and no real scores
        tokens.merge_by_pairs(rewrite)
    tokens.fit_gemma(rewrite)
    tokens.name_endings(rewrite)
    return rewrite


def gemma4(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source)
    rewrite.rename(  # the names in early files
        {
            r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
            r"\.layer_scalar$": ".layer_output_scale.weight",
            r"\.attn_post_norm": ".post_attention_norm",
            r"\.ffn_pre_norm\.": ".ffn_norm.",
            r"\.ffn_(pre|post)_norm": r".\1_ffw_norm",
        }
    )
    tokens.merge_by_pairs(rewrite)
    tokens.fit_gemma(rewrite)
    tokens.name_endings(rewrite)
    return rewrite


def qwen35(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source)
    heads.move_qwen35_head(rewrite)
    _delta_net(rewrite)
    _set_rope_sections(rewrite, source.of_architecture("rope.dimension_sections", [11, 11, 10]))
    return rewrite


def qwen3next(source: Header) -> Rewrite:
    """Later versions of Ollama label these files, and their pre-tokenizer, as Qwen3.5's."""
    rewrite = _delta_net(Rewrite.of_text(source, "qwen3next"))
    rewrite.keys[tokens.PRE] = "qwen2"
    tokens.name_endings(rewrite)
    return rewrite


def gptoss(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source, "gpt-oss")
    rewrite.default({"rope.scaling.type": "yarn"})
    rewrite.keys[tokens.PRE] = "gpt-4o"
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
    tokens.default_pre_tokenizer(rewrite, "tekken")
    return rewrite


def qwen25vl(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source, "qwen2vl")
    _set_rope_sections(rewrite, source.of_architecture("rope.mrope_section", [16, 24, 24]))
    tokens.default_pre_tokenizer(rewrite, "qwen2")
    return rewrite


def qwen3vl(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source)
    _set_rope_sections(rewrite, source.of_architecture("rope.mrope_section", [24, 20, 20]))
    rewrite.default({"n_deepstack_layers": len(source.of_architecture("vision.deepstack_visual_indexes", []))})
    if source.architecture == "qwen3vlmoe":
        _default_expert_width(rewrite)
    tokens.default_pre_tokenizer(rewrite, "qwen2")
    return rewrite


def llama4(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source)
    tokens.default_pre_tokenizer(rewrite, "llama4")
    tokens.name_endings(rewrite)
    return rewrite


def glm4moelite(source: Header) -> Rewrite:
    """llama.cpp counts the one compressed head that is cached, and gives the sizes of the real heads other keys."""
    rewrite, old = Rewrite.of_text(source, "deepseek2"), source.of_architecture
    rewrite.set(
        {
            "attention.head_count_kv": 1,
            "attention.key_length": old("attention.kv_lora_rank") + old("rope.dimension_count"),
            "attention.value_length": old("attention.kv_lora_rank"),
            "attention.key_length_mla": old("attention.key_length"),
            "attention.value_length_mla": old("attention.value_length"),
        }
    )
    tokens.default_pre_tokenizer(rewrite, "glm4")
    tokens.name_endings(rewrite)
    return rewrite


def olmo3(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source, "olmo2")
    rewrite.keys.pop("olmo2.rope.scaling.attn_factor", None)  # llama.cpp derives it, and would apply it twice
    tokens.default_pre_tokenizer(rewrite, "dbrx")
    tokens.name_endings(rewrite)
    return rewrite


def lfm2(source: Header) -> Rewrite:
    rewrite = Rewrite.of_text(source)
    rewrite.rename({r"^output_norm\.": "token_embd_norm."})
    rewrite.set({"feed_forward_length": rewrite.tensors["blk.0.ffn_gate.weight"].shape[1]})
    rewrite.keys[tokens.PRE] = "lfm2"
    return rewrite


def _default_gemma3_keys(rewrite: Rewrite) -> None:
    old = rewrite.source.of_architecture
    rewrite.default(
        {
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": old("rope.global.freq_base", 1e6),
            "rope.freq_base_swa": old("rope.local.freq_base", 1e4),
        }
    )


def _delta_net(rewrite: Rewrite) -> Rewrite:
    if isinstance(counts := rewrite.source.of_architecture("attention.head_count_kv"), list):
        rewrite.set({"attention.head_count_kv": max(counts)})
        layers = [count == 0 for count in counts]
        if f"blk.{len(layers)}.nextn.eh_proj.weight" in rewrite.tensors:
            layers.append(False)
        rewrite.default({"attention.recurrent_layers": layers})
    rewrite.rename({r"\.ssm_dt$": ".ssm_dt.bias"})
    rewrite.tensors = {name: piece for name, piece in rewrite.tensors.items() if not name.startswith("mtp.")}
    return rewrite


def _set_rope_sections(rewrite: Rewrite, sections: list[int]) -> None:
    rewrite.set({"rope.dimension_sections": [*sections, 0][:4]})


def _default_expert_width(rewrite: Rewrite) -> None:
    rewrite.default({"expert_feed_forward_length": rewrite.tensors["blk.0.ffn_gate_exps.weight"].shape[1]})

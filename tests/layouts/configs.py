"""The configurations of the tiny checkpoints."""

VOCABULARY = 288
SPECIAL = (
    *("<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>"),
    *("<|vision_start|>", "<|vision_end|>", "[IMG_BREAK]", "[IMG_END]", "<image>"),
    *("<|image>", "<image|>", "<|audio>", "<audio|>", "<audio>", "<|image_start|>", "<|image_end|>"),
)
IDS = {token: 256 + n for n, token in enumerate(SPECIAL)}
HALF = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 32768,
    "bos_token_id": IDS["<bos>"],
    "eos_token_id": IDS["<eos>"],
}
_GEMMA = _TEXT | {
    "model_type": "gemma3_text",
    "num_hidden_layers": 7,
    "sliding_window": 16,
    "query_pre_attn_scalar": 64,
}
_VISION = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 14,
}
_QWEN_IDS = {
    "image_token_id": IDS["<image>"],
    "video_token_id": VOCABULARY - 1,
    "vision_start_token_id": IDS["<|vision_start|>"],
    "vision_end_token_id": IDS["<|vision_end|>"],
}
_QWEN_VISION = {
    "depth": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_heads": 2,
    "out_hidden_size": 128,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}
_QWEN3_VISION = _QWEN_VISION | {"in_channels": 3, "patch_size": 16, "num_position_embeddings": 64}
_QWEN3 = _TEXT | {
    "num_hidden_layers": 3,  # more than the encoder has taps
    "head_dim": 128,
    "rope_theta": 5e6,
    "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
}
_QWEN35 = _TEXT | {
    "num_hidden_layers": 4,
    "full_attention_interval": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
# Every expert is used, here and in gptoss: rounding can change a choice among them, and the logits then jump.
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96, "norm_topk_prob": True}


def _named(architecture, model_type):
    return {"architectures": [architecture], "model_type": model_type}


def _qwen3(architecture, model_type, text, deepstack):
    vision = _QWEN3_VISION | {"deepstack_visual_indexes": deepstack}
    return _named(architecture, model_type) | _QWEN_IDS | {"text_config": text, "vision_config": vision}


def _mistral(text):
    return _named("Mistral3ForConditionalGeneration", "mistral3") | {
        "text_config": _TEXT | {"sliding_window": None} | text,
        "vision_config": _VISION
        | {"model_type": "pixtral", "head_dim": 32, "image_size": 1540, "num_channels": 3}
        | {"hidden_act": "silu", "rope_theta": 1e4},
        "image_token_index": IDS["<image>"],
        "spatial_merge_size": 2,
        "vision_feature_layer": -1,
        "tie_word_embeddings": False,
    }


def _gemma4(text, vision, audio=None):
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}
    ropes = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    }
    return _named("Gemma4ForConditionalGeneration", "gemma4") | {
        "text_config": _TEXT
        | layers
        | {"global_head_dim": 128, "sliding_window": 80, "final_logit_softcapping": 30.0, "rope_parameters": ropes}
        | {"use_bidirectional_attention": "vision"}
        | text,
        "vision_config": _VISION
        | {"patch_size": 16, "head_dim": 32, "num_key_value_heads": 2, "position_embedding_size": 64}
        | vision,
        "audio_config": audio,
        "image_token_id": IDS["<image>"],
        "audio_token_id": IDS["<audio>"],
    }


_LFM2 = _TEXT | {
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "norm_eps": 1e-5,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": False,
    "rope_theta": 1e6,
}
_YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
CONFIGS = {
    "gemma3": _named("Gemma3ForConditionalGeneration", "gemma3")
    | {
        "text_config": _GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": _VISION | {"model_type": "siglip_vision_model", "image_size": 112, "vision_use_head": False},
        # Ollama looks for these two here, unless the model has as many layers as a published one.
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "mm_tokens_per_image": 4,
        "image_token_index": IDS["<image>"],
    },
    "gemma3-text": _GEMMA
    | _named("Gemma3ForCausalLM", "gemma3_text")
    | {"rope_theta": 5e5, "rope_local_base_freq": 2e3, "sliding_window_pattern": 6},
    "qwen35": _qwen3("Qwen3_5ForConditionalGeneration", "qwen3_5", _QWEN35, []),
    "qwen35moe": _qwen3(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen3_5_moe",
        _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 96},
        [],
    ),
    "gptoss": _TEXT
    | _named("GptOssForCausalLM", "gpt_oss")
    | {
        "max_position_embeddings": 131072,
        "initial_context_length": 4096,
        "rope_theta": 1.5e5,
        "rope_scaling": _YARN | {"factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
        "sliding_window": 16,
        "num_local_experts": 4,
        "experts_per_token": 4,
        "num_experts_per_tok": 4,
    },
    "mistral3": _mistral({"model_type": "mistral", "rope_theta": 1e9}),
    "ministral3": _mistral(
        {
            "model_type": "ministral3",
            "max_position_embeddings": 512,
            "rope_parameters": _YARN
            | {"factor": 16.0, "original_max_position_embeddings": 32, "rope_theta": 1e6, "beta_fast": 2.0}
            | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
        }
    ),
    "qwen25vl": _TEXT
    | _named("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl")
    | _QWEN_IDS
    | {
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
        "vision_config": _QWEN_VISION
        | {"in_chans": 3, "patch_size": 14, "window_size": 112, "fullatt_block_indexes": [1, 3]},
    },
    "qwen3vl": _qwen3("Qwen3VLForConditionalGeneration", "qwen3_vl", _QWEN3, [1, 2]),
    "qwen3vlmoe": _qwen3("Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", _QWEN3 | _EXPERTS, [1, 2]),
    "gemma4": _gemma4(
        {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
        {"use_clipped_linears": True},
        {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 96},
    ),
    "gemma4-moe": _gemma4(
        {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_key_value_heads": 2, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 4, "moe_intermediate_size": 96},
        {"standardize": True},
    ),
    # llama.cpp has the sizes of the extra parts in its code, and which layers are sparse or share a cache.
    "gemma3n": _named("Gemma3nForConditionalGeneration", "gemma3n")
    | {
        "text_config": _TEXT
        | {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "num_hidden_layers": 25}
        | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 5, "num_kv_shared_layers": 5}
        | {"vocab_size_per_layer_input": VOCABULARY - 8, "hidden_size_per_layer_input": 256, "altup_num_inputs": 4}
        | {"activation_sparsity_pattern": [0.95] * 10 + [0.0] * 15, "sliding_window": 16}
        | {"rope_theta": 1e6, "rope_local_base_freq": 2e3}
    },
    "embeddinggemma": _GEMMA
    | _named("Gemma3ForCausalLM", "gemma3_text")
    | {"rope_theta": 1e6, "rope_local_base_freq": 1e4, "use_bidirectional_attention": True},
    "llama4": _named("Llama4ForConditionalGeneration", "llama4")
    | {
        "text_config": _TEXT
        | {"num_hidden_layers": 4, "intermediate_size": 96, "intermediate_size_mlp": 192, "rope_theta": 5e5}
        | {"num_local_experts": 4, "num_experts_per_tok": 4, "interleave_moe_layer_step": 2, "rms_norm_eps": 1e-5},
        "vision_config": _VISION
        | {"image_size": 112, "intermediate_size": 256, "pixel_shuffle_ratio": 0.5, "norm_eps": 1e-5}
        | {"vision_output_dim": 96, "projector_input_dim": 96, "projector_output_dim": 96, "rope_theta": 1e4},
        "image_token_index": IDS["<image>"],
    },
    "qwen3next": {key: value for key, value in _QWEN35.items() if key != "rope_parameters"}
    | _named("Qwen3NextForCausalLM", "qwen3_next")
    | _EXPERTS
    | {"shared_expert_intermediate_size": 96, "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "glm4moelite": {key: value for key, value in _TEXT.items() if key != "head_dim"}
    | _named("Glm4MoeLiteForCausalLM", "glm4_moe_lite")
    | {"num_key_value_heads": 2, "kv_lora_rank": 128, "q_lora_rank": 64, "rope_theta": 1e6}
    | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 64, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "num_experts_per_tok": 4, "n_shared_experts": 1, "moe_intermediate_size": 96}
    | {"norm_topk_prob": True, "routed_scaling_factor": 1.8},
    "olmo3": _TEXT
    | _named("Olmo3ForCausalLM", "olmo3")
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention"] * 3 + ["full_attention"], "sliding_window": 16}
    | {"rope_theta": 5e5, "max_position_embeddings": 65536}
    | {"rope_scaling": _YARN | {"factor": 8.0, "original_max_position_embeddings": 8192, "attention_factor": 1.2079}},
    "lfm2": _LFM2 | _named("Lfm2ForCausalLM", "lfm2"),
    "lfm2moe": _LFM2 | _named("Lfm2MoeForCausalLM", "lfm2_moe") | _EXPERTS | {"num_dense_layers": 1},
}
# Rows and columns of each model's test picture, at a size that needs no scaling, and how it is normalised.
PICTURES = {
    "gemma3": (112, 112, HALF),
    "llama4": (112, 112, HALF),
    **dict.fromkeys(("gemma4", "gemma4-moe"), (336, 480, {"image_mean": [0.0] * 3, "image_std": [1.0] * 3})),
    "qwen25vl": (168, 224, CLIP),
    **dict.fromkeys(("mistral3", "ministral3"), (84, 112, CLIP)),
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3vl", "qwen3vlmoe"), (96, 128, HALF)),
}

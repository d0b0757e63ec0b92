"""The parts of config.json that importers read. A value that llama.cpp would not honour fails to parse."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(gt=0, lt=2**31)]
Positive = Annotated[float, Meta(gt=0, lt=1e38)]


class Rope(Struct):
    rope_theta: Positive
    rope_type: Literal["default", "linear", "yarn", "llama3"] = "default"
    factor: Positive = 1.0
    original_max_position_embeddings: Count | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Annotated[float, Meta(ge=32, le=32)] | None = None
    beta_slow: Annotated[float, Meta(ge=1, le=1)] | None = None
    attention_factor: None = None
    mscale: None = None


class _Transformer(Struct):
    vocab_size: Count
    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    max_position_embeddings: Count


class Decoder(_Transformer):
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    rms_norm_eps: Positive = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10_000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None  # transformers 5 keeps the two above in here
    sliding_window: Count | None = None
    use_sliding_window: bool = False
    hidden_act: str = "silu"

    def __post_init__(self) -> None:
        if self.head_width < 2 or self.head_width % 2:
            raise ValueError(f"heads of width {self.head_width} cannot be rotated in pairs")

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def cache_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads


class Gemma3(Decoder, kw_only=True):
    """The published checkpoints leave out whatever equals the default in transformers."""

    vocab_size: Count = 262_208
    num_attention_heads: Count = 8
    max_position_embeddings: Count = 131_072
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    tie_word_embeddings: bool = True
    rope_theta: Positive = 1_000_000.0
    rope_local_base_freq: Positive = 10_000.0
    sliding_window: Count = 4096
    sliding_window_pattern: Count = 6
    layer_types: list[Literal["sliding_attention", "full_attention"]] | None = None
    query_pre_attn_scalar: Positive = 256.0
    final_logit_softcapping: Positive | None = None
    attn_logit_softcapping: None = None
    use_bidirectional_attention: bool | None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class Bert(_Transformer):
    type_vocab_size: Count = 2
    layer_norm_eps: Positive = 1e-12
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    id2label: dict[str, str] | None = None
    architectures: list[str] = []
    pad_token_id: Annotated[int, Meta(ge=0)] | None = 1

    def __post_init__(self) -> None:
        if self.first_position >= self.max_position_embeddings:
            raise ValueError("pad_token_id leaves no position for a token")

    @property
    def is_roberta(self) -> bool:
        return any(name.startswith("XLMRoberta") for name in self.architectures)

    @property
    def first_position(self) -> int:
        """RoBERTa counts positions on from the id of its padding token."""
        return (self.pad_token_id or 0) + 1 if self.is_roberta else 0


class Siglip(Struct):
    image_size: Count
    patch_size: Count
    hidden_size: Count = 1152
    intermediate_size: Count = 3072
    num_hidden_layers: Count = 12
    num_attention_heads: Count = 16
    layer_norm_eps: Positive = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

"""BERT and XLM-RoBERTa, as an embedder or as a cross-encoder."""

from gguf import PoolingType

from pannier.errors import InvalidRequestError
from pannier.store.importers import configs, pooling, vocabulary
from pannier.store.importers.checkpoint import Checkpoint, Tensor, parse
from pannier.store.importers.writing import LazyGguf


def embedder(checkpoint: Checkpoint) -> LazyGguf:
    config = parse(checkpoint.config, configs.Bert, "config.json")
    # sentence-transformers, too, takes the mean when the checkpoint does not say.
    output = _encoder(checkpoint, config, pooling.pooling(checkpoint) or PoolingType.MEAN)
    checkpoint.discard("pooler.")
    return output


def reranker(checkpoint: Checkpoint) -> LazyGguf:
    config = parse(checkpoint.config, configs.Bert, "config.json")
    if (labels := len(config.id2label) if config.id2label else 2) != 1:
        raise InvalidRequestError(f"this classifier has {labels} labels; only a reranker, with one, can be imported")
    output, width = _encoder(checkpoint, config, PoolingType.RANK), config.hidden_size
    hidden, last = (
        ("classifier.dense", "classifier.out_proj") if config.is_roberta else ("bert.pooler.dense", "classifier")
    )
    output.tensors |= checkpoint.take_layer(hidden, "cls", width, width)
    output.tensors |= checkpoint.take_layer(last, "cls.output", 1, width)
    checkpoint.discard("pooler.")
    return output


def _encoder(checkpoint: Checkpoint, config: configs.Bert, pooled: PoolingType) -> LazyGguf:
    width, inner = config.hidden_size, config.intermediate_size
    first = config.first_position
    trained = pooling.trained_tokens(checkpoint, config.max_position_embeddings - first)
    output = LazyGguf("bert", "F16")
    output.describe(
        {
            "context_length": trained,
            "embedding_length": width,
            "feed_forward_length": inner,
            "block_count": config.num_hidden_layers,
            "attention.head_count": config.num_attention_heads,
            "attention.layer_norm_epsilon": config.layer_norm_eps,
            "attention.causal": False,
            "pooling_type": int(pooled),
        }
    )
    prefix = checkpoint.prefix_of("embeddings.word_embeddings.weight") or ""
    for source, target, *shape in (
        ("word_embeddings", "token_embd", config.vocab_size, width),
        ("token_type_embeddings", "token_types", config.type_vocab_size, width),
        ("position_embeddings", "position_embd", config.max_position_embeddings, width),
        ("LayerNorm", "token_embd_norm", width),
    ):
        output.tensors |= checkpoint.take_layer(f"{prefix}embeddings.{source}", target, *shape)
    rows = output.tensors["position_embd.weight"].rows
    output.tensors["position_embd.weight"] = Tensor(
        (trained, width), lambda start, stop: rows(first + start, first + stop)
    )
    for layer in range(config.num_hidden_layers):
        for source, target, *shape in (
            ("attention.self.query", "attn_q", width, width),
            ("attention.self.key", "attn_k", width, width),
            ("attention.self.value", "attn_v", width, width),
            ("attention.output.dense", "attn_output", width, width),
            ("attention.output.LayerNorm", "attn_output_norm", width),
            ("intermediate.dense", "ffn_up", inner, width),
            ("output.dense", "ffn_down", width, inner),
            ("output.LayerNorm", "layer_output_norm", width),
        ):
            name = f"{prefix}encoder.layer.{layer}.{source}"
            output.tensors |= checkpoint.take_layer(name, f"blk.{layer}.{target}", *shape)
    checkpoint.discard("embeddings.position_ids", "embeddings.token_type_ids")
    output.metadata |= vocabulary.describe(checkpoint, config.vocab_size, generates=False)
    output.metadata["tokenizer.ggml.token_type_count"] = config.type_vocab_size
    return output

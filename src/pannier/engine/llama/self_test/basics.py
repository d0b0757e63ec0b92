"""The checks of the public interface. A build that fails one runs no model."""

from contextlib import closing

from pannier import llama_build
from pannier.engine.llama import loading, log, logged_sizes
from pannier.engine.llama.context import Context
from pannier.engine.llama.library import MissingSymbolError, ffi, lib, text
from pannier.engine.llama.self_test import toys
from pannier.engine.llama.self_test.toys import SHAPE, TOKENS, Toys, require
from pannier.engine.llama.vocabulary import Vocabulary
from pannier.planner.plan import HOST, MIB, Placement


def version() -> str:
    return text(lib.llama_version())


def check(made: Toys) -> None:
    _check_functions()
    log.start()
    _check_defaults()
    with (
        closing(loading.load_model(made.llama(), Placement())) as model,
        closing(Context(model, SHAPE, threads=1, adapters=(), workspace_bytes=0)) as context,
    ):
        found = lib.llama_n_ctx_seq(context.pointer), lib.llama_n_seq_max(context.pointer), context.batch_tokens
        require(found == (SHAPE.pool_tokens, SHAPE.slots, SHAPE.batch_tokens), "it misreads llama_context_params")
        spelt = [toys.FIRST_BYTE + byte for byte in b"hi"]
        require(Vocabulary(model).tokenize("hi") == spelt, "it tokenizes wrongly")
        toys.require_logits(context.logits([(TOKENS[:20], 0, 0, 20)]), 20, "its logits are wrong")
        context.copy(0, 1)
        context.load(2, context.save(0))
        for slot in 1, 2:
            context.cut(slot, 12)
            logits = context.logits([(TOKENS[12:14], 12, slot, 2)])
            toys.require_logits(logits, 14, "its logits are wrong after a sequence is copied")


def check_log(made: Toys) -> None:
    """Estimates stand on the log, when the memory breakdown cannot be read."""
    with (
        closing(loading.load_model(made.llama(), Placement(), dry=True)) as model,
        closing(Context(model, SHAPE, threads=1, adapters=(), workspace_bytes=0)) as context,
    ):
        cache = logged_sizes.cache_by_layer(loading.context_log(context.pointer), 1)[0]
        weights, _, compute = loading.allocated(context.pointer)[HOST]
    told = 0 <= cache - toys.CACHE_BYTES < MIB / 10 and compute and not weights
    require(told, "neither its memory breakdown nor its log tells what a model takes")


def _check_functions() -> None:
    wanted = ("llama_", "ggml_", "gguf_", *["mtmd_"] * ("mtmd" in llama_build.libraries()))
    if missing := [name for name in lib.declared() if name.startswith(wanted) and not hasattr(lib, name)]:
        raise MissingSymbolError(missing[0] + (f" and {len(missing) - 1} more functions" if missing[1:] else ""))


def _check_defaults() -> None:
    """A field that is added, moved or removed shifts these defaults, which serve as landmarks."""
    model, context = lib.llama_model_default_params(), lib.llama_context_default_params()
    quantize, f16 = lib.llama_model_quantize_default_params(), lib.GGML_TYPE_F16
    in_place = {
        "llama_model_params": model.load_mode == lib.LLAMA_LOAD_MODE_AUTO
        and _flags(model, "vocab_only", 5) == [0, 0, 1, 0, 0],
        "llama_context_params": (context.ctx_type, context.rope_scaling_type, context.flash_attn_type) == (0, -1, -1)
        and (context.yarn_ext_factor, context.type_k, context.type_v) == (-1, f16, f16)
        and _flags(context, "embeddings", 6) == [0, 1, 1, 1, 1, 0],
        "llama_model_quantize_params": _flags(quantize, "allow_requantize", 2) == [0, 1]
        and quantize.max_buf_size >= MIB,
    }
    if "mtmd" in llama_build.libraries():
        mtmd = lib.mtmd_context_params_default()
        in_place["mtmd_context_params"] = (
            mtmd.media_marker == lib.mtmd_default_marker()
            and (mtmd.image_min_tokens, mtmd.image_max_tokens) == (-1, -1)
            and mtmd.batch_max_tokens > 0
        )
    changed = [name for name, holds in in_place.items() if not holds]
    require(not changed, f"version {version()} has other fields in {' and '.join(changed)}")


def _flags(params: object, first: str, count: int) -> list[int]:
    """As bytes, since cffi refuses a bool that is neither 0 nor 1."""
    return list(ffi.buffer(ffi.addressof(params, first), count)[:])

"""Loaded weights, and what llama.cpp knows of them."""

from pannier.engine.llama.library import Pointer, ffi, lib, text
from pannier.engine.llama.packing import PackedWeights
from pannier.planner.plan import Files, Placement


class Model:
    """Made by `loading.load_model`. It must outlive its contexts."""

    def __init__(
        self, pointer: Pointer, files: Files, placement: Placement, log: str, kept: object, packed: PackedWeights | None
    ) -> None:
        self.pointer, self.files, self.placement = pointer, files, placement
        self.log = log  # of the load
        self.packed = packed
        self.on_host = not placement.layers
        self._kept = kept  # what llama.cpp holds pointers to
        self.trained_tokens: int = lib.llama_model_n_ctx_train(pointer)
        self.vocabulary_size: int = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(pointer))
        self.window: int = lib.llama_model_n_swa(pointer)  # 0 if no layer has a sliding window
        self.recurrent: bool = lib.llama_model_is_recurrent(pointer) or lib.llama_model_is_hybrid(pointer)
        # With the layers that predict further tokens, and the output layer.
        self.layer_count: int = lib.llama_model_n_layer(pointer) + lib.llama_model_n_layer_nextn(pointer) + 1
        self.width: int = lib.llama_model_n_embd(pointer)
        self.input_width: int = lib.llama_model_n_embd_inp(pointer)
        self.output_width: int = lib.llama_model_n_embd_out(pointer)

    def metadata(self, key: str) -> str:
        """A short value of the header, or what overrides it. Empty if there is none."""
        if key in (overrides := dict(self.files.overrides)):
            return str(overrides[key])
        value = ffi.new("char[128]")
        lib.llama_model_meta_val_str(self.pointer, key.encode(), value, len(value))
        return text(value)

    def template(self, name: str) -> str | None:
        return text(lib.llama_model_chat_template(self.pointer, name.encode())) or None

    def close(self) -> None:
        lib.llama_model_free(self.pointer)
        if self.packed:
            self.packed.close()

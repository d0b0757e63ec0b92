"""Logits straight from llama.cpp, with none of Pannier's engine in between: a yardstick for tests."""

import ctypes
from contextlib import ExitStack

import llama_cpp as native
import numpy as np
from llama_cpp import mtmd_cpp as mtmd


class Direct(ExitStack):
    """One model and one sequence on the CPU. Use it in a `with` block."""

    def __init__(self, path, *, adapter=None, context_tokens=1024):
        super().__init__()
        native.llama_backend_init()
        model_params = native.llama_model_default_params()
        model_params.n_gpu_layers = 0
        self.model = native.llama_model_load_from_file(bytes(path), model_params)
        assert self.model, f"llama.cpp cannot load {path}"
        self.callback(native.llama_model_free, self.model)
        self.vocab = native.llama_model_get_vocab(self.model)
        params = native.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = context_tokens
        params.n_threads = params.n_threads_batch = 1
        self.context = native.llama_init_from_model(self.model, params)
        self.callback(native.llama_free, self.context)
        if adapter:
            adapters = (native.llama_adapter_lora_p_ctypes * 1)(
                native.llama_adapter_lora_init(self.model, bytes(adapter))
            )
            native.llama_set_adapters_lora(self.context, adapters, 1, (ctypes.c_float * 1)(1.0))

    def read(self, tokens):
        """Append tokens to the sequence and return the logits after the last."""
        array = (native.llama_token * len(tokens))(*tokens)
        assert native.llama_decode(self.context, native.llama_batch_get_one(array, len(tokens))) == 0
        return self._last_logits()

    def look(self, projector, pixels, before, after):
        """Start the sequence with text, an image (rows, columns, RGB bytes) and text; return the last logits."""
        params = mtmd.mtmd_context_params_default()
        params.use_gpu, params.warmup, params.n_threads = False, False, 1
        vision = mtmd.mtmd_init_from_file(bytes(projector), self.model, params)
        assert vision, f"llama.cpp cannot load {projector}"
        self.callback(mtmd.mtmd_free, vision)
        data = (ctypes.c_uint8 * pixels.size).from_buffer_copy(pixels.tobytes())
        bitmaps = (mtmd.mtmd_bitmap_p_ctypes * 1)(mtmd.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], data))
        self.callback(mtmd.mtmd_bitmap_free, bitmaps[0])
        chunks = mtmd.mtmd_input_chunks_init()
        self.callback(mtmd.mtmd_input_chunks_free, chunks)
        prompt = before.encode() + mtmd.mtmd_default_marker() + after.encode()
        text = mtmd.mtmd_input_text(prompt, len(prompt), False, True)
        assert mtmd.mtmd_tokenize(vision, chunks, ctypes.byref(text), bitmaps, 1) == 0
        self.clear()
        end, batch = ctypes.byref(native.llama_pos()), native.llama_n_batch(self.context)
        assert mtmd.mtmd_helper_eval_chunks(vision, self.context, chunks, 0, 0, batch, True, end) == 0
        return self._last_logits()

    def _last_logits(self):
        row = native.llama_get_logits_ith(self.context, -1)
        return np.ctypeslib.as_array(row, (native.llama_vocab_n_tokens(self.vocab),)).copy()

    def clear(self):
        native.llama_memory_clear(native.llama_get_memory(self.context), True)

    def greedy(self, tokens, limit):
        """The most likely continuation, up to the limit or an end token."""
        answer = []
        while len(answer) < limit:
            tokens = [int(self.read(tokens).argmax())]
            if native.llama_vocab_is_eog(self.vocab, tokens[0]):
                break
            answer += tokens
        return answer

    def tokenize(self, text):
        data = text.encode()
        tokens = (native.llama_token * (len(data) + 2))()
        return tokens[: native.llama_tokenize(self.vocab, data, len(data), tokens, len(tokens), False, True)]

    def piece(self, token):
        buffer = ctypes.create_string_buffer(4096)
        length = native.llama_token_to_piece(self.vocab, token, buffer, len(buffer), 0, True)
        return buffer.raw[:length]

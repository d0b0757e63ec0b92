"""Logits straight from llama.cpp, with none of Pannier's engine in between: a yardstick for tests."""

from contextlib import ExitStack

import numpy as np

from pannier.engine.llama import log, tiles
from pannier.engine.llama.library import exported, ffi, lib


def undeclared(library, name, signature):
    """A function that only tests call."""
    return ffi.cast(signature, exported(library, name))


class Direct(ExitStack):
    """One model and one sequence on the CPU. Use it in a `with` block."""

    def __init__(self, path, *, adapter=None, context_tokens=1024):
        super().__init__()
        log.start()
        model_params = lib.llama_model_default_params()
        model_params.n_gpu_layers = 0
        self.model = lib.llama_model_load_from_splits([ffi.new("char[]", bytes(path))], 1, model_params)
        assert self.model, f"llama.cpp cannot load {path}"
        self.callback(lib.llama_model_free, self.model)
        self.vocab = lib.llama_model_get_vocab(self.model)
        params = lib.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = context_tokens
        params.n_threads = params.n_threads_batch = 1
        self.context = lib.llama_init_from_model(self.model, params)
        self.callback(lib.llama_free, self.context)
        if adapter:
            lib.llama_set_adapters_lora(self.context, [lib.llama_adapter_lora_init(self.model, bytes(adapter))], 1, [1])

    def read(self, tokens):
        """Append tokens to the sequence and return the logits after the last."""
        last_position = undeclared("llama", "llama_memory_seq_pos_max", "int (*)(memory_p, int)")
        start = last_position(lib.llama_get_memory(self.context), 0) + 1
        with ffi.gc(lib.llama_batch_ext_init(self.context), lib.llama_batch_ext_free) as batch:
            for index, token in enumerate(tokens):
                assert lib.llama_batch_ext_add_token(batch, 0, token) == index
                lib.llama_batch_ext_set_pos(batch, index, [start + index])
            lib.llama_batch_ext_set_output_logits(batch, len(tokens) - 1, True)
            assert lib.llama_process(self.context, lib.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        return self._last_logits()

    def look(self, projector, pixels, before, after, arrange=None):
        """Start the sequence with text, an image (rows, columns, RGB bytes) and text; return the last logits.

        `arrange` is given each encoded tile and the width of a token, and returns what the model is to read.
        """
        bitmap = lib.mtmd_bitmap_init(pixels.shape[1], pixels.shape[0], pixels.tobytes())
        return self._take(projector, bitmap, before, after, arrange)

    def listen(self, projector, samples, before, after):
        """The same with audio, as float32 at the projector's rate."""
        bitmap = lib.mtmd_bitmap_init_from_audio(len(samples), ffi.from_buffer("float[]", samples))
        return self._take(projector, bitmap, before, after)

    def _take(self, projector, bitmap, before, after, arrange=None):
        params = lib.mtmd_context_params_default()
        params.use_gpu, params.warmup, params.n_threads = False, False, 1
        vision = lib.mtmd_init_from_file(bytes(projector), self.model, params)
        assert vision, f"llama.cpp cannot load {projector}"
        self.callback(lib.mtmd_free, vision)
        self.callback(lib.mtmd_bitmap_free, bitmap)
        chunks = lib.mtmd_input_chunks_init()
        self.callback(lib.mtmd_input_chunks_free, chunks)
        prompt = ffi.new("char[]", before.encode() + ffi.string(lib.mtmd_default_marker()) + after.encode())
        assert lib.mtmd_tokenize(vision, chunks, [(prompt, len(prompt) - 1, False, True)], [bitmap], 1) == 0
        self.clear()
        batch_tokens, width = lib.llama_n_ubatch(self.context), lib.llama_model_n_embd_inp(self.model)
        signature = "int (*)(projector_p, context_p, chunk_p, int, int, int, bool, int32_t *)"
        prefill, position = undeclared("mtmd", "mtmd_helper_eval_chunk_single", signature), ffi.new("int32_t *")
        for index in range(count := lib.mtmd_input_chunks_size(chunks)):
            chunk, place = lib.mtmd_input_chunks_get(chunks, index), (position[0], 0, batch_tokens)
            if arrange and tiles.is_tile(chunk):
                assert lib.mtmd_encode_chunk(vision, chunk) == 0
                data = ffi.buffer(
                    lib.mtmd_get_output_embd(vision), 4 * width * lib.mtmd_input_chunk_get_n_tokens(chunk)
                )
                rows = ffi.from_buffer("float[]", arrange(np.frombuffer(data, np.float32), width))
                decode = lib.mtmd_helper_decode_image_chunk
                assert decode(vision, self.context, chunk, rows, *place, position, ffi.NULL, ffi.NULL) == 0
            else:
                assert prefill(vision, self.context, chunk, *place, index == count - 1, position) == 0
        return self._last_logits()

    def _last_logits(self):
        row = undeclared("llama", "llama_get_logits_ith", "float *(*)(context_p, int)")(self.context, -1)
        return np.frombuffer(ffi.buffer(row, 4 * lib.llama_vocab_n_tokens(self.vocab)), np.float32).copy()

    def clear(self):
        lib.llama_memory_clear(lib.llama_get_memory(self.context), True)

    def is_ending(self, token):
        return lib.llama_vocab_is_eog(self.vocab, token)

    def greedy(self, tokens, limit):
        """The most likely continuation, up to the limit or an end token."""
        answer = []
        while len(answer) < limit:
            tokens = [int(self.read(tokens).argmax())]
            if self.is_ending(tokens[0]):
                break
            answer += tokens
        return answer

    def tokenize(self, text):
        data = text.encode()
        tokens = ffi.new("int32_t[]", len(data) + 2)
        return ffi.unpack(tokens, lib.llama_tokenize(self.vocab, data, len(data), tokens, len(tokens), False, True))

    def piece(self, token):
        buffer = ffi.new("char[4096]")
        return ffi.unpack(buffer, lib.llama_token_to_piece(self.vocab, token, buffer, len(buffer), 0, True))

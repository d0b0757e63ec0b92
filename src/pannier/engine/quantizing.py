"""`python -m pannier.engine.quantizing SOURCE TARGET FILE_TYPE`: llama.cpp's quantiser, logging to standard error."""

import ctypes
import os
import sys

from pannier.devices.cores import thread_count
from pannier.lifeline import exit_when_input_closes

_BUFFER_BYTES = 512 << 20


def main(source: str, target: str, file_type: str) -> int:
    exit_when_input_closes()
    os.environ["GGML_NO_BACKTRACE"] = "1"
    import llama_cpp

    llama_cpp.llama_log_set(llama_cpp.llama_log_callback(), None)  # undoes the bindings' filter
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread, params.max_buf_size = int(file_type), thread_count(), _BUFFER_BYTES
    return int(llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.pointer(params)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

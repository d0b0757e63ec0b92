"""llama.cpp's quantiser, logging to standard error. Its arguments are the source, the target and the file type."""

import ctypes
import os
import sys

import llama_cpp

from pannier.devices.cores import thread_count
from pannier.engine.llama import native
from pannier.lifeline import exit_when_input_closes

_BUFFER_BYTES = 512 << 20


def main(source: str, target: str, file_type: str) -> int:
    exit_when_input_closes()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread, params.max_buf_size = int(file_type), thread_count(), _BUFFER_BYTES
    with native.complaints():
        return int(llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.pointer(params)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""llama.cpp's quantiser."""

import os
from contextlib import chdir
from pathlib import Path

from pannier.engine.ipc import capabilities
from pannier.engine.llama import log
from pannier.engine.llama.library import ffi, lib

_BUFFER_BYTES = 512 << 20


def quantize(source: str, target: str, file_type: int, threads: int) -> bool:
    """Whether it succeeded. It logs each tensor, and any failure, to standard error."""
    capabilities.of_current_build()  # raises if the build would misread the parameters
    params = lib.llama_model_quantize_default_params()
    params.ftype, params.nthread, params.max_buf_size = file_type, threads, _BUFFER_BYTES
    whole_source, output = os.fsencode(Path(source).absolute()), Path(target)
    # On Windows it opens the target in the legacy code page, which may not spell the user's folder.
    with log.capture(), chdir(output.parent):
        return not lib.llama_model_quantize(whole_source, os.fsencode(output.name), ffi.addressof(params))

"""cffi's form of the headers beside this file. Parsing them is slow, so the result is kept with Python's bytecode."""

import contextlib
import io
import zlib
from pathlib import Path
from typing import Any

import _cffi_backend

from pannier import remembering

HEADERS = [Path(__file__).with_name(name) for name in ("ggml_public.h", "llama_public.h", "ggml_private.h")]
# Room for what a C++ function returns: a std::map, what follows it, and whatever a later version appends.
_CPP_RESULT = "struct cpp_result { size_t words[32]; };"


def load() -> Any:
    """An FFI object that knows the declarations, and has opened no library."""
    text = "".join(path.read_text() for path in HEADERS) + _CPP_RESULT
    name = f"declarations.{_cffi_backend.__version__}.{zlib.crc32(text.encode()):08x}.py"
    kept = Path(__file__).with_name("__pycache__") / name
    with contextlib.suppress(OSError, SyntaxError, KeyError, ValueError):
        return _run(kept.read_bytes())
    remembering.save(kept, module := _parse(text))
    return _run(module)


def _parse(text: str) -> bytes:
    import cffi  # slow to import

    parser, module = cffi.FFI(), io.StringIO()
    parser.cdef(text)
    parser.set_source("declarations", None)
    with contextlib.redirect_stdout(None):  # it announces the module
        parser.emit_python_code(module)  # type: ignore[arg-type]
    return module.getvalue().encode()


def _run(module: bytes) -> Any:
    names: dict[str, Any] = {}
    exec(module, names)
    # cffi 2 aborts if it first meets a table of functions by way of a function whose type is in that table.
    names["ffi"].sizeof("struct ggml_backend_device")
    return names["ffi"]

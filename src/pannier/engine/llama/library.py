"""The shared libraries. `ffi` has the declarations, and `lib` their functions and constants, found at first use."""

import ctypes
import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pannier import llama_build
from pannier.engine.llama import declarations
from pannier.errors import RunnerError

Pointer = Any  # cffi's: false if null, and equal to any other with its address

_LOAD_ORDER = ("ggml-base", "ggml", "llama", "mtmd")  # each needs those before it

ffi = declarations.load()


class _Symbols:
    """The functions and constants of all the libraries together."""

    def declared(self) -> list[str]:
        return dir(opened_libraries()[0])

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            for library in opened_libraries():
                with suppress(AttributeError, ffi.error):
                    setattr(self, name, found := getattr(library, name))
                    return found
        raise MissingSymbolError(name)


class MissingSymbolError(RunnerError, AttributeError):
    """The build lacks a function that is declared."""

    def __init__(self, name: str) -> None:
        super().__init__(f"this build of llama.cpp has no {name}; run `pannier engine install` for one that has")


lib: Any = _Symbols()


@functools.cache
def load_backends() -> None:
    """This is when the GPU backends read the environment. Unless it comes first, llama.cpp looks for them by itself."""
    paths = llama_build.libraries()
    for folder in sorted({path.parent for name, path in paths.items() if name not in _LOAD_ORDER}):
        with _searching(folder):
            lib.ggml_backend_load_all_from_path(os.fsencode(folder))
    if not lib.ggml_backend_dev_by_type(lib.GGML_BACKEND_DEVICE_TYPE_CPU):
        raise RunnerError(
            f"no CPU backend in {paths['ggml'].parent} runs on this machine; run `pannier engine install` for another"
        )


def address(pointer: Pointer) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def text(string: Pointer) -> str:
    """Empty for a null pointer."""
    return str(ffi.string(string).decode(errors="replace")) if string else ""


def callback(table: Pointer, slot: str, function: Any) -> Pointer:
    """Put a Python function into a table of C functions. The caller keeps the result for as long as it is there."""
    setattr(table, slot, pointer := ffi.callback(ffi.typeof(getattr(table, slot)), function))
    return pointer


@contextmanager
def replaced(table: Pointer, slot: str, function: Any) -> Iterator[None]:
    """The same for a while."""
    original, _kept = getattr(table, slot), callback(table, slot, function)
    try:
        yield
    finally:
        setattr(table, slot, original)


def exported(library: str, name: str) -> int | None:
    """The address of a symbol that is not declared. cffi cannot look up one whose name is no C identifier."""
    opened_libraries()
    symbol = getattr(_handle(llama_build.libraries()[library]), name, None)
    return symbol and ctypes.cast(symbol, ctypes.c_void_p).value


@functools.cache
def opened_libraries() -> list[Any]:
    """Loading them touches no GPU."""
    paths = llama_build.libraries()
    return [ffi.dlopen(ffi.cast("void *", _handle(paths[name])._handle)) for name in _LOAD_ORDER if name in paths]


@functools.cache
def _handle(path: Path) -> ctypes.CDLL:
    """Not by cffi, which would unload the library at exit, under the threads and finalizers that still use it."""
    try:
        with _searching(path.parent):
            return ctypes.CDLL(str(path), winmode=0)  # Windows' own search, which finds a toolkit on the PATH
    except OSError as error:
        raise RunnerError(
            f"{path.name} cannot be loaded ({error}); run `pannier engine install` for a build that suits this system"
        ) from None


@contextmanager
def _searching(folder: Path) -> Iterator[None]:
    """Let a library find those beside it, and none in the current folder.

    Windows searches the current folder, and so does Linux for the empty entry that CMake leaves in a build's RUNPATH.
    """
    if sys.platform == "win32":
        os.add_dll_directory(str(folder))
        ctypes.windll.kernel32.SetDllDirectoryW(str(folder))  # for a plain LoadLibrary, like ggml's own
    previous = None
    with suppress(OSError):  # the current folder may be gone, or closed to this user
        previous = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        with suppress(OSError):
            os.chdir(previous or folder)

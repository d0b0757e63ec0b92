"""The two memory queries that llama.cpp offers only to C++. Each is a capability."""

import functools
import os
import sys
from typing import Any, NamedTuple

from pannier.engine.llama.library import MissingSymbolError, Pointer, exported, ffi

_KEY = 4  # the word of a node at which its key lies, in all three libraries


class MapLayout(NamedTuple):
    """Where a C++ library keeps the parts of a std::map, in words."""

    words: int  # the last one is the number of nodes
    root: int
    children: tuple[int, int]
    has_head: bool = False  # `root` then leads to a node that is the root's parent and every leaf's child

    def rows(self, words: Pointer, width: int) -> list[list[int]]:
        """Each key, followed by the `width` sizes of its value. The nodes, some bytes each, are never freed."""
        count, root, end = words[self.words - 1], words[self.root], 0
        if self.has_head:
            root, end = ffi.cast("size_t *", root)[1], root
        rows: list[list[int]] = []
        pending = [root]
        while pending and len(rows) <= count:
            if (address := pending.pop()) != end:
                node = ffi.unpack(ffi.cast("size_t *", address), _KEY + 1 + width)
                rows.append(node[_KEY:])
                pending += [node[child] for child in self.children]
        if len(rows) != count:
            raise ValueError(f"a std::map of {count} nodes is not laid out as expected")
        return rows


LIBSTDCXX, LIBCXX, MSVC = MapLayout(6, 2, (2, 3)), MapLayout(3, 1, (0, 1)), MapLayout(2, 0, (0, 2), has_head=True)


class _Query(NamedTuple):
    library: str
    parameters: str
    itanium_name: str  # GCC, Clang and mingw
    msvc_name: str


_MEMORY_BREAKDOWN = _Query(
    "llama",
    "context_p",
    "_Z26llama_get_memory_breakdownPK13llama_context",
    "?llama_get_memory_breakdown@@YA?AV?$map@PEAUggml_backend_buffer_type@@Ullama_memory_breakdown_data@@"
    "U?$less@PEAUggml_backend_buffer_type@@@std@@V?$allocator@U?$pair@QEAUggml_backend_buffer_type@@"
    "Ullama_memory_breakdown_data@@@std@@@4@@std@@PEBUllama_context@@@Z",
)
_PROJECTOR_USAGE = _Query(
    "mtmd",
    "const char *, struct mtmd_context_params",
    "_Z21mtmd_get_memory_usagePKc19mtmd_context_params",
    "?mtmd_get_memory_usage@@YA?AUmtmd_memory_usage@@PEBDUmtmd_context_params@@@Z",
)


class ProjectorUsage(NamedTuple):
    size: int  # 0 if the projector cannot be loaded
    image_max_tokens: int  # negative where the projector fixes the size
    non_causal: bool


def memory_breakdown(context: Pointer) -> list[tuple[Pointer, tuple[int, int, int]]]:
    """Bytes of weights, cache and compute for each type of buffer."""
    function, layout = _bound(_MEMORY_BREAKDOWN)
    result = function(context)
    rows = layout.rows(result.words, 3)
    return [(ffi.cast("buffer_type_p", key), (weights, cache, compute)) for key, weights, cache, compute in rows]


def projector_usage(path: str, params: Pointer) -> ProjectorUsage:
    function, layout = _bound(_PROJECTOR_USAGE)
    result = function(os.fsencode(path), params)
    size, after_map = sum(size for _, size in layout.rows(result.words, 1)), result.words + layout.words
    return ProjectorUsage(size, ffi.cast("int *", after_map)[0], ffi.cast("bool *", after_map)[4])


@functools.cache
def _bound(query: _Query) -> tuple[Any, MapLayout]:
    itanium = LIBCXX if sys.platform == "darwin" else LIBSTDCXX
    for name, layout in (query.itanium_name, itanium), (query.msvc_name, MSVC):
        if address := exported(query.library, name):
            return ffi.cast(f"struct cpp_result (*)({query.parameters})", address), layout
    raise MissingSymbolError(query.msvc_name[1:].partition("@")[0])

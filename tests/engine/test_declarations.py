"""Pannier's declarations against the headers of the pinned source. Nothing is loaded: a compiler is the judge."""

import re
import subprocess

import cffi
import pytest

from pannier import llama_build
from pannier.engine.llama.declarations import HEADERS

OURS = re.sub(r"(?s)/\*.*?\*/", "", "".join(path.read_text() for path in HEADERS))
THEIRS = "llama", "gguf", "mtmd", "mtmd-helper", "ggml-rpc", "ggml-impl", "ggml-backend-impl"
STRUCT = re.compile(r"^struct (\w+) \{((?:[^{}]|\{[^{}]*\})*)\};", re.MULTILINE)
ENUM = re.compile(r"^enum \w+ \{([^}]*)\};", re.MULTILINE)

CPP_QUERIES = """
#include <cstddef>
#include <type_traits>
#include "llama-ext.h"
#include "mtmd.h"
#define SAME(...) static_assert(std::is_same_v<__VA_ARGS__>)
using Sizes = llama_memory_breakdown_data;
using Usage = mtmd_memory_usage;
SAME(decltype(&llama_get_memory_breakdown), std::map<ggml_backend_buffer_type_t, Sizes> (*)(const llama_context *));
static_assert(offsetof(Sizes, model) == 0 && offsetof(Sizes, context) == 8 && offsetof(Sizes, compute) == 16);
static_assert(sizeof(Sizes) == 24);
SAME(decltype(&mtmd_get_memory_usage), Usage (*)(const char *, mtmd_context_params));
SAME(decltype(Usage::backend_mem_usage), std::map<ggml_backend_dev_t, size_t>);
SAME(decltype(Usage::image_max_tokens), int);
SAME(decltype(Usage::use_non_causal), bool);
static_assert(offsetof(Usage, image_max_tokens) == sizeof(Usage::backend_mem_usage));
static_assert(offsetof(Usage, use_non_causal) == offsetof(Usage, image_max_tokens) + 4);
"""


def errors(compiler, source):
    includes = [f"-isystem{folder}" for folder in llama_build.headers()]
    command = [*compiler.split(), "-fsyntax-only", "-Werror", *includes, "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0 or "error" in done.stderr
    return "\n".join(line for line in done.stderr.splitlines() if "error" in line)


def drift(declarations):
    """What differs. A function that is declared again with another type is an error by itself."""
    ffi = cffi.FFI()
    ffi.cdef(declarations)
    functions = re.findall(r"\b((?:llama|ggml|gguf|mtmd)_\w+)\(", declarations)
    holds = {}
    for name, value in re.findall(r"(\w+) = (-?\d+)", ",".join(ENUM.findall(declarations))):
        holds[name] = f"{name} == {value}"
    for name in re.findall(r"\(\*(\w+)_f\)", declarations):
        real = f"{name}_t" if name == "ggml_backend_set_n_threads" else f"__typeof__(&{name})"
        holds[name] = f"__builtin_types_compatible_p({name}_f, {real})"
    for name, _ in STRUCT.findall(declarations):
        holds |= struct_facts(name, dict(ffi.typeof(f"struct {name}").fields))
    source = [
        *(f'#include "{header}.h"' for header in THEIRS),
        *(f"void *uses_{name} = {name};" for name in functions),
        STRUCT.sub(r"struct our_\1 {\2};", ENUM.sub("", declarations)),
        *(f'_Static_assert({fact}, "{name}");' for name, fact in holds.items()),
    ]
    return errors("cc -xc -std=gnu11", "\n".join(source))


def struct_facts(struct, fields):
    facts = {}
    for name, field in fields.items():
        real, ours = f"((struct {struct} *)0)->{name}", f"((struct our_{struct} *)0)->{name}"
        if name in ("spare", "rest"):
            continue
        if field.type.cname in ("void *", "uintptr_t"):
            same = f"__builtin_classify_type({real}) == __builtin_classify_type((void *)0)"
        elif field.type.cname == "int32_t":  # or an enum that Pannier leaves at its default
            same = f"sizeof({real}) == 4 && __builtin_classify_type(+{real}) == __builtin_classify_type(0)"
        else:
            same = f"__builtin_types_compatible_p(__typeof__({real}), __typeof__({ours}))"
        placed = f"offsetof(struct {struct}, {name}) == offsetof(struct our_{struct}, {name})"
        facts[f"{struct}.{name}"] = f"{placed} && {same}"
    if "rest" not in fields:
        size = f"offsetof(struct our_{struct}, spare)" if "spare" in fields else f"sizeof(struct our_{struct})"
        facts[f"the size of {struct}"] = f"sizeof(struct {struct}) == {size}"
    return facts


def test_declarations_match_the_headers():
    assert not (found := drift(OURS)), found


def test_cpp_queries_return_what_is_read_from_them():
    assert not (found := errors("c++ -xc++ -std=c++17 -Wno-invalid-offsetof", CPP_QUERIES)), found


@pytest.mark.parametrize(
    ("right", "wrong", "named"),
    [
        ("void *alloc_buffer_n, ", "void ", "ggml_backend_buffer_type_i.get_alloc_size"),
        ("swa_full, kv_unified", "kv_unified, swa_full", "llama_context_params.swa_full"),
        ("    context_p ctx_other;\n", "", "the size of llama_context_params"),
        ("float moe_cache_cpu_share", "int32_t moe_cache_cpu_share", "moe_cache_cpu_share"),
        ("GGML_TYPE_I32 = 26", "GGML_TYPE_I32 = 25", "GGML_TYPE_I32"),
        ("size_t llama_max_devices", "int32_t llama_max_devices", "llama_max_devices"),
        ("size_t llama_max_devices", "size_t llama_most_devices", "llama_most_devices"),
        ("size_t, size_t, device_p *)", "size_t, device_p *)", "ggml_backend_rpc_start_server"),
    ],
    ids=[
        "lost slot",
        "swapped flags",
        "new last field",
        "field type",
        "enum",
        "result",
        "no such function",
        "procedure",
    ],
)
def test_drift_is_named(right, wrong, named):
    assert named in drift(OURS.replace(right, wrong))

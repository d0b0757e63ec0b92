"""Turning a kernel into machine code, once for a processor and a version of this package."""

import functools
import hashlib
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm

from pannier import remembering
from pannier.kernels import instructions
from pannier.kernels.code import ENTRY, Code

_DIGEST_BYTES = 32


class Compiler:
    """Keeps what it compiles in the first folder that can be written to, and loaded for as long as it lives."""

    def __init__(self, caches: list[Path]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.initialize_native_asmparser()
        processor, features = llvm.get_host_cpu_name(), llvm.FeatureMap(instructions.features()).flatten()
        sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        version = digest(llvmlite.__version__, llvm.get_process_triple(), processor, features, sources)
        self.folders = [cache / version for cache in caches]
        self._machine = functools.partial(
            llvm.Target.from_default_triple().create_target_machine, processor, features, opt=3, jit=True
        )
        self._loaded: dict[Hashable, tuple[int, llvm.ExecutionEngine]] = {}
        self._lock = threading.Lock()

    def address[*Ts](self, write: Callable[[*Ts], Code], *options: *Ts) -> int:
        """Of the kernel that a function writes, given these options."""
        if (key := (write, options)) not in self._loaded:
            with self._lock:
                if key not in self._loaded:
                    paths = [folder / f"{write.__name__}-{digest(*options)}.o" for folder in self.folders]
                    self._loaded[key] = self._load(_remembered(paths) or self._compile(write(*options), paths))
        return self._loaded[key][0]

    def _compile(self, code: Code, paths: list[Path]) -> bytes:
        module, machine = llvm.parse_assembly(code.finish()), self._machine()
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # variables go to registers. Other passes would undo choices that the kernels make
        passes.add_aggressive_dce_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        compiled: bytes = machine.emit_object(module)
        remembering.save_in_one(paths, hashlib.sha256(compiled).digest() + compiled)
        return compiled

    def _load(self, compiled: bytes) -> tuple[int, llvm.ExecutionEngine]:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
        engine.finalize_object()
        return engine.get_function_address(ENTRY), engine


def _remembered(paths: list[Path]) -> bytes | None:
    """Not if it is damaged, as after a power cut."""
    for path in paths:
        with suppress(OSError):
            content = path.read_bytes()
            if hashlib.sha256(compiled := content[_DIGEST_BYTES:]).digest() == content[:_DIGEST_BYTES]:
                return compiled
    return None


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

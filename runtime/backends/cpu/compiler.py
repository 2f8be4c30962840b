"""Compiles kernels to machine code, keeps it on disk, and loads it into this process."""

import ctypes
import functools
import hashlib
from collections.abc import Callable, Hashable
from pathlib import Path

import llvmlite
from llvmlite import binding

from longdraft.gguf_loader import blocks
from longdraft.gguf_loader.cache import make_once, private_folder
from longdraft.runtime.backends import batch_table, cache_types, portable, sampling_rule, sizes
from longdraft.runtime.backends.compile_progress import count_kernel
from longdraft.runtime.backends.cpu.isa import Isa
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.kernel_folder import remove_kernels

Emitter = Callable[..., None]  # takes a Kernel, then the options that are fixed in the code

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SIGNATURE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


def target_machine(isa: Isa, triple: str = "") -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(triple or binding.get_process_triple())
    features = ",".join(f"+{feature}" for feature in isa.features)
    return target.create_target_machine(isa.cpu, features, opt=3, jit=True)


def optimized(
    machine: binding.TargetMachine, isa: Isa, name: str, emit: Emitter, *options: Hashable
) -> binding.ModuleRef:
    kernel = Kernel(name, isa)
    emit(kernel, *options)
    kernel.finish()
    kernel.module.triple, kernel.module.data_layout = machine.triple, str(machine.target_data)
    module = binding.parse_assembly(str(kernel.module))
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False  # kernels do their own
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


@functools.cache
def _code_folder() -> str:
    """A name that changes with anything the machine code depends on."""
    shared = (
        Path(str(module.__file__)) for module in (blocks, batch_table, cache_types, portable, sampling_rule, sizes)
    )
    sources = [path.read_bytes() for path in (*sorted(Path(__file__).parent.glob("*.py")), *shared)]
    return hashlib.sha256(repr((sources, llvmlite.__version__, binding.get_process_triple())).encode()).hexdigest()[:16]


def _isa_folder(isa: Isa) -> str:
    """Machines that share a cache folder can have one instruction set but different prefetch settings."""
    prefetch = isa.weight_prefetch
    return f"{isa.name}-prefetch-{prefetch.bytes_ahead}-L{prefetch.cache_level}"


def _cached(path: Path, build: Callable[[], bytes]) -> bytes:
    """The file ends with a checksum of the code, since LLVM crashes on an object that is cut or damaged."""

    def write(partial: Path) -> None:
        code = build()
        partial.write_bytes(code + hashlib.sha256(code).digest())

    stored = make_once(path, write).read_bytes()
    code, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
    if hashlib.sha256(code).digest() == checksum:
        return code
    path.unlink(missing_ok=True)
    make_once(path, write)
    return build()


class Compiled:
    """One kernel, loaded."""

    def __init__(self, isa: Isa, emit: Emitter, *options: Hashable) -> None:
        name = "_".join([emit.__name__, *map(str, options)])
        machine = target_machine(isa)

        @functools.cache
        def build() -> bytes:
            count_kernel()
            return machine.emit_object(optimized(machine, isa, name, emit, *options))

        try:
            folder = private_folder("kernels") / _code_folder()
            if not folder.exists():
                remove_kernels(folder.parent, sparing=folder)  # they are outdated
            code = _cached(folder / _isa_folder(isa) / f"{name}.o", build)
        except OSError:  # a read-only or full cache costs time, not the run
            code = build()
        self._engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        self.address: int = self._engine.get_function_address(name)
        self.call = _SIGNATURE(self.address)


compiled = functools.cache(Compiled)

"""Chooses the back end, and explains why a GPU that is present goes unused."""

import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch

from gguf_loader.errors import BadInput
from runtime.backends.backend import Backend


def _gpu_present() -> bool:
    return torch.cuda.is_available() or Path("/dev/nvidiactl").exists() or bool(shutil.which("nvidia-smi"))


def cuda_obstacle() -> str | None:
    """Why the CUDA back end cannot run here, with the remedy."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA; install a CUDA build of torch"
    if not torch.cuda.is_available():
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return f"torch finds no GPU with CUDA_VISIBLE_DEVICES={visible!r}"
        return f"torch finds no GPU; it needs an NVIDIA driver for CUDA {torch.version.cuda}"
    major, minor = torch.cuda.get_device_capability()
    oldest = min(int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_"))
    if 10 * major + minor < max(oldest, 70):
        return f"its compute capability is {major}.{minor}; longdraft needs 7.0, and this torch build {oldest / 10}"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; the CUDA back end needs it, and Linux"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler; install gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's C headers; install them (python3-dev on Debian and Ubuntu)"
    return None


def choose_backend(name: str, threads: int | None, note: Callable[[str], None]) -> Backend:
    """Each back end is imported only if it is chosen: Triton and LLVM are slow to import, and may be absent."""
    obstacle = cuda_obstacle() if name in ("auto", "cuda") else f"--backend {name} was given"
    if obstacle is None:
        from runtime.backends.cuda.backend import CudaBackend

        return CudaBackend()
    if name == "cuda":
        raise BadInput(f"--backend cuda cannot run: {obstacle}. Or use --backend cpu.")
    if _gpu_present():
        note(f"the GPU goes unused: {obstacle}")
    if name == "reference":
        from runtime.backends.reference.backend import ReferenceBackend

        return ReferenceBackend(threads)
    from runtime.backends.cpu.backend import CpuBackend

    return CpuBackend(threads)

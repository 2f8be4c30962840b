"""Builds and loads the executor's C++ core, and declares the layouts of `core/launch.h`."""

import ctypes
import enum
import functools
import hashlib
import os
import platform
import subprocess
from pathlib import Path

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__

from longdraft.gguf_loader.cache import make_once

SOURCES = Path(__file__).with_name("core")
# The built core and the compiled kernels are kept here.
CACHE = Path(os.environ.get("PTX_CACHE") or Path(__file__).parents[3] / ".pytest_cache" / "ptx")
LANES = 32

_FLAGS = ["-std=c++20", "-O2", "-ftree-vectorize", "-fvect-cost-model=dynamic", "-shared", "-fPIC"]
_FLAGS += ["-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"]
_FLAGS += ["-fno-semantic-interposition", "-Wno-psabi"]
_FLAGS += ["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []


class Flag(enum.IntFlag):
    GUARDED = 1
    GUARD_NEGATED = 2
    WARP_WIDE = 4
    BRANCH = 8
    EXIT = 16
    BARRIER = 32
    MULTIPLY_ADD = 64
    READ_ONLY = 128
    ACQUIRE = 256
    RELEASE = 512


OPERANDS = 15
INSTRUCTION = np.dtype(
    [("handler", "u8"), ("flags", "u4"), ("guard", "i4"), ("immediate", "i4"), ("operands", "i4", OPERANDS)]
)


class Launch(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("code", "constants_end", "parameters", "ranges")),
        *((name, ctypes.c_int64) for name in ("range_count", "registers", "shared_bytes", "warps")),
        ("grid", ctypes.c_int64 * 3),
        *((name, ctypes.c_int64) for name in ("starts_early", "products_per_sum")),
    ]


class Outcome(ctypes.Structure):
    _fields_ = [
        ("fault", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("instruction", "block", "multiplying_blocks")),
    ]


def _build(path):
    """One translation unit compiles sooner than several."""
    includes = "".join(f'#include "{source}"\n' for source in sorted(SOURCES.glob("*.cpp")))
    subprocess.run(["g++", *_FLAGS, "-xc++", "-", "-o", path], input=includes, text=True, check=True)


@functools.cache
def core():
    sources = [source.read_text() for source in sorted(SOURCES.iterdir())]
    digest = hashlib.sha256(repr((sources, _FLAGS, __cpu_features__)).encode()).hexdigest()
    # PyDLL keeps the GIL, since the core's race checks have global state.
    library = ctypes.PyDLL(str(make_once(CACHE / f"core-{digest[:16]}.so", _build)))
    library.find_handler.restype = ctypes.c_void_p
    library.run_launch.argtypes = ctypes.POINTER(Launch), ctypes.c_uint64, ctypes.POINTER(Outcome)
    library.run_launch.restype = None
    return library

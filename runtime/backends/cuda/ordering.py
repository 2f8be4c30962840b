"""How a kernel waits for the kernel before it, and how the programs of one kernel find out which finished last.

On sm_90 and later, kernels use programmatic dependent launch: a kernel may start while the one before it still runs.
So every kernel calls `wait_for_inputs` before it reads or writes any memory. It may only prefetch weights first.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

CACHE_LINE, PREFETCHED_LINES = tl.constexpr(128), tl.constexpr(128)


@triton.jit
def wait_for_inputs() -> None:
    """Let the next kernel start, and wait until all earlier kernels have finished."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch_lines(addresses: tl.tensor) -> None:
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1)


@triton.jit
def prefetch_weights(start: tl.tensor, count: tl.tensor) -> None:
    """Ask for the first 16 KiB of `count` elements in the L2 cache. Weights never change, so this need not wait."""
    if cuda_capability_geq(9):
        PER_LINE: tl.constexpr = CACHE_LINE * 8 // start.dtype.element_ty.primitive_bitwidth
        prefetch_lines(start + tl.minimum(tl.arange(0, PREFETCHED_LINES) * PER_LINE, count - 1))


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """Count this program as finished, and return whether it is the last of `programs`.

    The last one can read what the others stored, with `load_fresh`. It resets the counter for the next launch.
    """
    tl.debug_barrier()  # one thread counts for all, so all must have stored
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def load_fresh(addresses: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load past the L1 cache, which the stores of other SMs do not update. Masked values are zero."""
    return tl.load(addresses, mask, 0, cache_modifier=".cg")

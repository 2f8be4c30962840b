"""One launch of a kernel, with its arguments packed. Like a node of a CUDA graph, it keeps only addresses."""

import ctypes
import itertools
import struct

import numpy as np

from tests.support.ptx import library
from tests.support.ptx.program import PARAMETER_BYTES

_SCRATCH_POINTERS = 2  # Triton adds these parameters, which our kernels do not use
_seeds = itertools.count(1)  # each run has another order of blocks and warps


class CardFault(AssertionError):
    """The code did something that is undefined, or an error, on a card."""


def flat_arguments(signature, values):
    """Each argument that is a parameter of the compiled kernel, after its Triton type."""
    for kind, value in zip(signature, values, strict=True):
        if isinstance(kind, tuple):
            yield from flat_arguments(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _extent(tensor):
    """From the first element to the end of the last. The gaps between strided rows count as inside."""
    last = sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    start = tensor.data_ptr()
    return start, start + (last + 1) * tensor.element_size() if tensor.numel() else start


class Launch:
    def __init__(self, program, grid, arguments, metadata):
        """`arguments` come from `flat_arguments`, and `metadata` is the compiled kernel's."""
        if grid[0] >= 2**31 or max(grid[1:]) >= 2**16:
            raise CardFault(f"the grid {grid} of {program.name} is too large")
        ranges = [(table.ctypes.data, table.ctypes.data + table.nbytes) for table in program.tables]
        parameters = bytearray()
        for kind, value in arguments:
            if kind[0] == "*":
                ranges.append(_extent(value))
                value = value.data_ptr()
            parameters += struct.pack("<f4x", value) if kind == "fp32" else struct.pack("<Q", value % 2**64)
        parameters += bytes(_SCRATCH_POINTERS * PARAMETER_BYTES)
        assert len(parameters) == program.parameter_count * PARAMETER_BYTES

        self.program = program
        self._arrays = np.frombuffer(parameters, np.uint8), np.array(ranges, np.uint64)
        self._launch = library.Launch(
            code=program.code.ctypes.data,
            constants_end=program.constants.ctypes.data + program.constants.nbytes,
            parameters=self._arrays[0].ctypes.data,
            ranges=self._arrays[1].ctypes.data,
            range_count=len(ranges),
            registers=program.registers,
            shared_bytes=metadata.shared,
            warps=metadata.num_warps,
            grid=grid,
            starts_early=metadata.launch_pdl,
            products_per_sum=16 if metadata.target.arch >= 90 else 8,
        )

    def may_touch(self, start, end):
        return any(first < end and start < last for first, last in self._arrays[1].tolist())

    def run(self):
        """Return how many blocks reached a dot product."""
        outcome = library.Outcome()
        library.core().run_launch(ctypes.byref(self._launch), next(_seeds), ctypes.byref(outcome))
        if outcome.fault:
            place = self.program.describe(outcome.instruction)
            block = f"block {outcome.block} of {tuple(self._launch.grid)}"
            raise CardFault(f"{outcome.fault.decode()} in {self.program.name}, {block}, at {place}")
        return outcome.multiplying_blocks

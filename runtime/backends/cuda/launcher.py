"""Launches kernels, and spells out the arguments that many of them take."""

import os
from typing import Any

from torch import Tensor
from triton import next_power_of_2

from longdraft.runtime.backends.compile_progress import count_kernel
from longdraft.runtime.backends.cuda.device import Card
from longdraft.runtime.backends.ops import Norm
from longdraft.runtime.backends.sizes import round_up


def use_synchronous_mma() -> None:
    """Make Triton emit `mma.sync` on every card with tensor cores.

    On Hopper it would emit the asynchronous `wgmma`, with the unpacked weights in registers. Triton 3.6 to 3.8 then
    overwrite those registers while the tensor cores may still read them (triton-lang/triton issue 9433). On sm_100 it
    would choose between two kinds of instruction by a tile's size, so a row's bits could depend on the step's width.
    """
    os.environ["DISABLE_MMA_V3"] = "1"
    os.environ["DISABLE_MMA_V5"] = "1"


class Launcher:
    def __init__(self, card: Card, dependent_launch: bool) -> None:
        use_synchronous_mma()
        self._card = card
        self._variants: set[object] = set()
        # The compiler could fuse a multiplication and an addition in one variant of a kernel and not in another.
        self._options = {"enable_fp_fusion": False, "launch_pdl": dependent_launch}

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        if (variant := (kernel.__name__, *options.items())) not in self._variants:
            self._variants.add(variant)
            count_kernel()
        self._card.launch(kernel, grid, *arguments, **self._options, **options)


def strided(rows: Tensor | None) -> tuple[Tensor | None, int]:
    return rows, 0 if rows is None else rows.stride(0)


def norm_of(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (norm.scale, float(norm.eps)) if norm else (None, 0.0)


def head_sizes(head_size: int) -> dict[str, int]:
    return {"HEAD": head_size, "FEATURES": max(next_power_of_2(head_size), 16)}


def warps_for(values: int) -> int:
    return min(max(values // 512, 1), 16)


def whole_row(columns: int) -> dict[str, int]:
    size = next_power_of_2(round_up(columns, 32))
    return {"SIZE": size, "num_warps": warps_for(size)}

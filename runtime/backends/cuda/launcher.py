"""Launches kernels, and spells out the arguments that many of them take."""

from typing import Any

from torch import Tensor
from triton import next_power_of_2

from runtime.backends.compile_progress import count_kernel
from runtime.backends.cuda.device import Card
from runtime.backends.ops import Norm
from runtime.backends.sizes import round_up


class Launcher:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._variants: set[object] = set()

    def __call__(self, kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
        if (variant := (kernel.__name__, *options.items())) not in self._variants:
            self._variants.add(variant)
            count_kernel()
        # The compiler could fuse a multiplication and an addition in one variant of a kernel and not in another.
        self._card.launch(kernel, grid, *arguments, enable_fp_fusion=False, **options)


def strided(rows: Tensor | None) -> tuple[Tensor | None, int]:
    return rows, 0 if rows is None else rows.stride(0)


def norm_of(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (norm.scale, float(norm.eps)) if norm else (None, 0.0)


def head_sizes(head_size: int) -> dict[str, int]:
    return {"HEAD": head_size, "FEATURES": max(next_power_of_2(head_size), 16)}


def whole_row(columns: int) -> dict[str, int]:
    size = next_power_of_2(round_up(columns, 32))
    return {"SIZE": size, "num_warps": min(max(size // 512, 1), 16)}

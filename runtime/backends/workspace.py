"""Buffers that an op needs between its own kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from runtime.backends.sizes import ROW_ALIGNMENT, round_up


class Workspace:
    """Makes each buffer when an op first asks for it, which is at start-up. All layers then share it."""

    def __init__(self, zeros: Callable[..., Tensor]) -> None:
        self._zeros = zeros
        self._buffers: dict[tuple[str, tuple[int, ...], torch.dtype], Tensor] = {}

    def get(self, purpose: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        key = purpose, shape, dtype
        if key not in self._buffers:
            self._buffers[key] = self._zeros(*shape, dtype=dtype)
        return self._buffers[key]

    def rows(self, purpose: str, count: int, columns: int) -> Tensor:
        return self.get(purpose, count, round_up(columns, ROW_ALIGNMENT))[:, :columns]

"""Buffers that an op needs between its own kernels."""

from collections.abc import Callable

import torch
from torch import Tensor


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

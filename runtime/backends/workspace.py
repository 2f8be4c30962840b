"""Holds a device's scratch buffers."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from runtime.backends.scratch import Scratch


class Workspace:
    """Makes each buffer when an op first asks for it, which is at start-up. All layers then share it."""

    def __init__(self, zeros: Callable[..., Tensor]) -> None:
        self._zeros = zeros
        self.buffers: dict[Scratch, Tensor] = {}

    def get(self, scratch: Scratch) -> Tensor:
        if scratch not in self.buffers:
            self.buffers[scratch] = self._zeros(*scratch.shape, dtype=getattr(torch, scratch.dtype))
        return self.buffers[scratch]

    def each(self, scratches: Iterable[Scratch]) -> list[Tensor]:
        return [self.get(scratch) for scratch in scratches]

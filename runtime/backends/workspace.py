"""Holds a device's scratch buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from longdraft.runtime.backends.scratch import Scratch

if TYPE_CHECKING:
    from torch import Tensor


class Workspace:
    """Makes each buffer when an op first asks for it, which is at start-up. All layers then share it."""

    def __init__(self, zeros: Callable[..., Tensor]) -> None:
        self._zeros = zeros
        self.buffers: dict[Scratch, Tensor] = {}

    def get(self, scratch: Scratch) -> Tensor:
        if scratch not in self.buffers:
            self.buffers[scratch] = self._zeros(*scratch.shape, dtype=scratch.dtype)
        return self.buffers[scratch]

    def each(self, scratches: Iterable[Scratch]) -> list[Tensor]:
        return [self.get(scratch) for scratch in scratches]

"""The CPU back end."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from gguf_loader.tensors import StoredTensor
from runtime.backends.backend import Backend, Step, as_weight, rows_to_pack
from runtime.backends.cache_types import CacheType
from runtime.backends.cpu.builder import LANES
from runtime.backends.cpu.compiler import compiled
from runtime.backends.cpu.isa import Isa, best_isa
from runtime.backends.cpu.layout import slot_bytes
from runtime.backends.cpu.memory import Arena
from runtime.backends.cpu.ops import CpuOps
from runtime.backends.cpu.packing import repack
from runtime.backends.cpu.panels import panel_bytes
from runtime.backends.ops import KvCache, Weight
from runtime.backends.sizes import PAGE, ceil_div, round_up
from runtime.backends.workspace import Workspace

_PIECE_BYTES = 8 << 20  # one thread maps and repacks this much at a time
_MOST_READERS = 16


class CpuBackend(Backend):
    name = "cpu"
    device = torch.device("cpu")
    ops: CpuOps

    def __init__(self, threads: int, isa: Isa | None = None) -> None:
        self._isa, self._threads = isa or best_isa(), threads
        self.description = f"cpu ({self._isa.name}, {self._threads} thread{'s' * (self._threads > 1)})"
        self._arena = Arena()
        self._readers = ThreadPoolExecutor(min(self._threads, _MOST_READERS))
        self._packing: deque[Future[None]] = deque()
        self._backlog = 0
        self.workspace = Workspace(self._arena.zeros)
        self.ops = CpuOps(self._isa, self._threads, self.workspace)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._arena.zeros(*shape, dtype=dtype)

    @contextmanager
    def loading(self, planned_bytes: int = 0) -> Iterator[None]:
        self._backlog = 4 * self._threads
        try:
            yield
        finally:
            self._backlog = 0
            self._catch_up()

    def abort_steps_when(self, condition: Callable[[], bool] | None) -> None:
        self.ops.pool.should_abort = condition

    def _catch_up(self) -> None:
        while len(self._packing) > self._backlog:
            self._packing.popleft().result()

    def load(self, tensor: StoredTensor) -> Weight:
        return as_weight(tensor, self._repack(rows_to_pack(tensor, LANES)))

    def _repack(self, tensor: StoredTensor) -> Tensor:
        columns = tensor.shape[-1]
        panels = self.zeros(ceil_div(tensor.rows, LANES), panel_bytes(tensor.type, columns), dtype=torch.uint8)
        kernel = compiled(self._isa, repack, tensor.type)
        piece = round_up(ceil_div(_PIECE_BYTES, tensor.row_bytes), LANES)

        def pack(first: int) -> None:
            rows = tensor.read_rows(first, min(piece, tensor.rows - first))
            words = [rows.ctypes.data, tensor.row_bytes, panels[first // LANES].data_ptr(), panels.stride(0), len(rows)]
            arguments = np.array(words, np.int64)
            kernel.call(arguments.ctypes.data, 0, 0)

        for first in range(0, tensor.rows, piece):
            self._packing.append(self._readers.submit(pack, first))
            self._catch_up()
        return panels

    def _cache_memory(self, kind: CacheType, heads: int, head_size: int, pages: int) -> tuple[Tensor, ...]:
        return (self.zeros(pages * PAGE * heads * slot_bytes(kind, head_size), dtype=torch.uint8),)

    def by_page(self, cache: KvCache) -> list[Tensor]:
        """A page's positions are interleaved, so it is one row of bytes."""
        return [store.data[0].view(cache.pages, 1, -1) for store in (cache.keys, cache.values)]

    def read_through(self, rows: Tensor) -> None:
        self.ops.read_through(rows)

    def capture(self, step: Step) -> Step:
        return self.ops.record(step)

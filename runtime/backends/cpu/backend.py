"""The CPU back end."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.backend import Backend, Step, as_weight
from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.cpu import numa, weight_folder
from longdraft.runtime.backends.cpu.builder import LANES
from longdraft.runtime.backends.cpu.isa import Isa, best_isa
from longdraft.runtime.backends.cpu.layout import slot_bytes
from longdraft.runtime.backends.cpu.memory import Arena
from longdraft.runtime.backends.cpu.ops import CpuOps
from longdraft.runtime.backends.cpu.repacker import Panels, Repacker, panels_shape
from longdraft.runtime.backends.cpu.weight_file import WeightFile
from longdraft.runtime.backends.host_tensor import host_tensor, torch_tensor, type_name
from longdraft.runtime.backends.ops import KvCache, Weight
from longdraft.runtime.backends.sizes import PAGE
from longdraft.runtime.backends.workspace import Workspace
from longdraft.runtime.errors import LastingFailure

if TYPE_CHECKING:
    from torch import Tensor


def _zeros(arena: Arena, as_tensor: Callable[[NDArray[Any]], Tensor], *shape: int, dtype: object) -> Tensor:
    """The workspace holds this and not the back end, so that no cycle of references keeps a dropped model in memory."""
    return as_tensor(arena.zeros(shape, type_name(dtype)))


class CpuBackend(Backend):
    name = "cpu"
    panel_rows = LANES
    ops: CpuOps

    def __init__(
        self,
        threads: int,
        isa: Isa | None = None,
        with_torch: bool = True,
        map_limit: int = 0,
        experts_on_disk: bool = False,
    ) -> None:
        """Only torch's tensors can be copied to another back end's. The last two are as in `EngineSettings`."""
        isa = isa or best_isa()
        self.description = f"cpu ({isa.name}, {threads} thread{'s' * (threads > 1)})"
        self._as_tensor = torch_tensor if with_torch else host_tensor
        self._arena = Arena()
        self._repacker = Repacker(isa, threads)
        self._packing: deque[Future[Panels]] = deque()
        self._backlog = 0
        self._weight_files: list[WeightFile] = []
        self._map_limit, self._experts_on_disk = map_limit, experts_on_disk
        self.device = self.zeros(1).device
        self.workspace = Workspace(partial(_zeros, self._arena, self._as_tensor))
        self.ops = CpuOps(isa, threads, self.workspace, experts_on_disk)
        self._thread_nodes = [affinity.node for affinity in self.ops.pool.affinities]

    def zeros(self, *shape: int, dtype: object = "float32") -> Tensor:
        return _zeros(self._arena, self._as_tensor, *shape, dtype=dtype)

    def from_host(self, array: NDArray[Any]) -> Tensor:
        return self._as_tensor(array)

    @contextmanager
    def loading(self, planned_bytes: int = 0) -> Iterator[None]:
        self._backlog = self._repacker.backlog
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
        panels = self._arena.zeros(panels_shape(tensor), "uint8")
        numa.place(panels, self._thread_nodes, is_mapped=False)
        for piece in self._repacker.start(tensor, panels):
            self._packing.append(piece)
            self._catch_up()
        return as_weight(tensor, self._as_tensor(panels))

    def load_together(self, matrices: Collection[StoredTensor], on_bytes: Callable[[int], object]) -> None:
        if not self._map_limit or sum(matrix.nbytes for matrix in matrices) < weight_folder.SMALLEST_MAPPED:
            return

        def pack(ordered: list[StoredTensor]) -> Iterator[tuple[StoredTensor, Panels]]:
            for matrix, piece in self._repacker.in_order(ordered):
                on_bytes(piece.nbytes)
                yield matrix, piece

        try:
            file = WeightFile(matrices)
            mapped = file.open(pack, self._map_limit, is_resident=not self._experts_on_disk)
        except OSError as error:
            if not self._experts_on_disk:
                return  # A full or read-only cache folder costs time, and not the run.
            raise LastingFailure(
                f"the experts do not fit in memory, and cannot be kept in {weight_folder.weight_folder()}: {error}. "
                "Free some space there, or name another folder in LONGDRAFT_CACHE."
            ) from error
        self._weight_files.append(file)
        for matrix, panels in mapped.items():
            if not self._experts_on_disk:
                numa.place(panels, self._thread_nodes, is_mapped=True)
            self.loaded[matrix] = as_weight(matrix, self._as_tensor(panels.reshape(panels_shape(matrix))))

    def check_weights(self, are_suspect: bool = False) -> None:
        for file in self._weight_files:
            file.check(are_suspect)

    def _cache_memory(self, kind: CacheType, heads: int, head_size: int, pages: int) -> tuple[Tensor, ...]:
        return (self.zeros(pages * PAGE * heads * slot_bytes(kind, head_size), dtype="uint8"),)

    def by_page(self, cache: KvCache) -> list[Tensor]:
        """A page's positions are interleaved, so it is one row of bytes."""
        return [store.data[0].view(cache.pages, 1, -1) for store in (cache.keys, cache.values)]

    def read_through(self, rows: Tensor) -> None:
        self.ops.read_through(rows)

    def capture(self, step: Step) -> Step:
        return self.ops.record(step)

"""Gives the layers of one stage their weights and memory, on a device."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.progress import reporting
from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.backend import Backend, Mailbox
from longdraft.runtime.backends.cache_types import tail_of
from longdraft.runtime.backends.host_tensor import reinterpreted
from longdraft.runtime.backends.ops import Batch, ExactTokens, ExpertCall, KvCache, Lora, Ops, RopeAngles, Weight
from longdraft.runtime.backends.sizes import ROW_ALIGNMENT, round_up
from longdraft.runtime.engine.stage_state import StageState
from longdraft.runtime.engine.tables import Tables
from longdraft.runtime.models.dry_run import Requirements
from longdraft.runtime.models.loading import BatchKind, Layer, Loader, Numbers, OffloadedLayer, PlacedLayer, StateSpec
from longdraft.runtime.models.ngram_table import NgramTable
from longdraft.runtime.models.rope import Rope
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.footprint import (
    buffer_rows,
    cache_bytes,
    exact_copies,
    memory_shape,
    number_bytes,
    ring_pages,
    weight_bytes,
    window_pages,
)
from longdraft.runtime.planning.plan import ModelPlan
from longdraft.runtime.planning.settings import EngineSettings

if TYPE_CHECKING:
    from torch import Tensor

    from longdraft.runtime.backends.cpu.backend import CpuBackend
    from longdraft.runtime.backends.cuda.backend import CudaBackend
    from longdraft.runtime.backends.cuda.expert_offload import ExpertOffload


@dataclass(frozen=True)
class _RopeLayer:
    frequencies: Tensor
    rope: Rope
    out: RopeAngles

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.rotation(batch, self.frequencies, self.rope.magnitude, self.out, self.rope.block, self.rope.offset)


class StageLoader(Loader):
    def __init__(
        self, file: ModelFile, backend: Backend, settings: EngineSettings, on_bytes: Callable[[int], object] = int
    ) -> None:
        super().__init__(file)
        self.backend = backend
        self.settings = settings
        self.state = StageState(backend)
        self.tables = Tables(backend, settings)
        self._on_bytes = on_bytes
        self.hosts: dict[int, StageLoader] = {}  # of the layers whose experts are elsewhere
        # The layers among those that this card works on too, and the experts of each that it caches.
        self.assisted_layers: frozenset[int] = frozenset()
        self.cache_slots = 0
        self.offloaded_calls: list[tuple[ExpertCall, ExpertCall]] = []  # each on the host, and here
        self._holds_only_slots = False
        self.lookups: list[tuple[NgramTable, Mailbox]] = []
        self._buffers: dict[tuple[object, int, bool], Tensor] = {}
        self._rope_layers: dict[tuple[Rope, bool], _RopeLayer] = {}
        self._ring_tables: dict[int, Tensor] = {}  # by window
        self._fills: dict[tuple[int, float], Tensor] = {}

    def rope_layers(self) -> list[Layer]:
        """The layers that work out the angles, for buffers of this loader's length."""
        return [layer for (_, is_short), layer in self._rope_layers.items() if is_short == self.is_short]

    def _weight(self, tensor: StoredTensor, bias: Tensor | None, lora: Lora | None) -> Weight:
        if self._holds_only_slots:
            return replace(cast("CudaBackend", self.backend).cache_slots(tensor, self.cache_slots), bias=bias)
        loaded = self.backend.loaded
        if tensor not in loaded:
            loaded[tensor] = self.backend.load(tensor)
            self.backend.after_loads(lambda: self._on_bytes(tensor.nbytes))
        return replace(loaded[tensor], bias=bias, lora=lora)

    def _vector(self, tensor: StoredTensor, read: Callable[[], Numbers]) -> Tensor:
        return self.backend.constant(read())

    def constant(self, values: Numbers) -> Tensor:
        return self.backend.constant(values)

    def filled(self, length: int, value: float) -> Tensor:
        if (length, value) not in self._fills:
            self._fills[length, value] = self.backend.constant(np.full(length, value, np.float32))
        return self._fills[length, value]

    def rows(self, name: object, columns: int, integers: bool = False, fill: float = 0) -> Tensor:
        if (key := (name, columns, self.is_short)) not in self._buffers:
            rows = self.backend.rows(buffer_rows(self.is_short, self.settings), columns)
            if fill:
                rows.fill_(fill)
            self._buffers[key] = reinterpreted(rows, "int32") if integers else rows
        return self._buffers[key]

    def looked_up(self, table: NgramTable) -> Tensor:
        mailbox = self.backend.mailbox(self.settings.width, round_up(table.columns, ROW_ALIGNMENT))
        self.lookups.append((table, mailbox))
        return reinterpreted(mailbox.tensor, "float32")[:, : table.columns]

    def rotation(self, rope: Rope) -> RopeAngles:
        if (key := (rope, self.is_short)) not in self._rope_layers:
            out = RopeAngles(*(self.rows((rope, part), len(rope.frequencies)) for part in ("cos", "sin")))
            self._rope_layers[key] = _RopeLayer(self.backend.constant(np.array(rope.frequencies)), rope, out)
        return self._rope_layers[key].out

    def cache(self, heads: int, kv_heads: int, head_size: int, window: int = 0) -> KvCache:
        name, state, settings = self.prefix.rstrip("."), self.state, self.settings

        def with_pages(pages: int) -> KvCache:
            return self.backend.new_cache(name, kv_heads, head_size, pages, settings.cache_types)

        if name in state.caches:
            return state.caches[name]
        if window:
            cache = replace(
                with_pages(settings.slots * ring_pages(window, settings)), ring_table=self._ring_table(window)
            )
            copies = with_pages(settings.snapshots * window_pages(window)) if settings.snapshots else None
            state.add_page_rings(cache, copies, settings)
        else:
            cache = with_pages(settings.pages)
        state.caches[name] = replace(cache, exact=self._exact_tokens(kv_heads, head_size))
        return state.caches[name]

    def shared_cache(self, owner: str, heads: int, kv_heads: int, head_size: int, window: int = 0) -> KvCache:
        cache = self.under(owner).cache(heads, kv_heads, head_size, window)
        return replace(cache, exact=self._exact_tokens(kv_heads, head_size))

    def _exact_tokens(self, kv_heads: int, head_size: int) -> ExactTokens | None:
        specs = exact_copies(kv_heads, head_size, self.settings)
        if not specs:
            return None
        first, ring = (self.memory(name, spec) for name, spec in specs.items())
        if (key := ("exact copies", ring.shape[2], False)) not in self._buffers:
            self._buffers[key] = self.backend.zeros(self.settings.width, ring.shape[2], dtype="float16")
        return ExactTokens(tail_of(self.settings.cache_types), first, ring, self._buffers[key])

    def _ring_table(self, window: int) -> Tensor:
        if window not in self._ring_tables:
            slots, length = self.settings.slots, ring_pages(window, self.settings)
            pages = np.arange(slots)[:, None] * length + np.arange(self.settings.context_pages + 1) % length
            self._ring_tables[window] = self.backend.constant(pages.astype(np.int32).flatten()).view(slots, -1)
        return self._ring_tables[window]

    def memory(self, name: str, kind: StateSpec) -> Tensor:
        name, state = self.prefix + name, self.state
        if name not in state.memories:
            dtype = {1: "int8", 2: "float16", 4: "float32"}[number_bytes(kind, self.settings)]
            state.memories[name] = kind, self.backend.zeros(*memory_shape(kind, self.settings), dtype=dtype)
            if kind.rows and self.settings.snapshots:
                state.snapshots[name] = self.backend.zeros(
                    self.settings.snapshots, kind.rows, kind.columns, dtype=dtype
                )
        return state.memories[name][1]

    def batch(self, which: BatchKind) -> Batch:
        return self.tables.batch(which)

    def movable(
        self, index: int, load: Callable[[Loader], Layer], sent: Callable[[Loader], list[Tensor]]
    ) -> PlacedLayer:
        if index not in self.hosts:
            return load(self)
        host = self.hosts[index].under(self.prefix, self.file)
        host.is_short = self.is_short
        pairs = list(zip(sent(self), sent(host), strict=True))
        layer, offload_index = load(host), None
        if index in self.assisted_layers:
            here, offload_index = self.under(self.prefix), len(self.offloaded_calls)
            here._holds_only_slots = True
            self.offloaded_calls.append((cast(ExpertCall, layer), cast(ExpertCall, load(here))))
        return OffloadedLayer(layer, host.backend, host.batch(BatchKind.FED), pairs, offload_index)

    def expert_offload(self, streams: bool) -> ExpertOffload | None:
        """Call it once the weights are whole."""
        if not self.offloaded_calls:
            return None
        from longdraft.runtime.backends.cuda.expert_cache import HostedLayer
        from longdraft.runtime.backends.cuda.expert_offload import ExpertOffload

        host, layers = self.hosts[min(self.assisted_layers)], [HostedLayer(*calls) for calls in self.offloaded_calls]
        return ExpertOffload(cast("CudaBackend", self.backend), cast("CpuBackend", host.backend), layers, streams)


def _matrix_and_cache_bytes(placed: ModelPlan, device: Device, matrices: list[StoredTensor]) -> int:
    needs = Requirements.of(placed.needs(device))
    caches = sum(cache_bytes(cache, placed.settings, device.backend) for cache in needs.caches)
    return caches + placed.expert_cache_bytes(device) + sum(weight_bytes(matrix, device.backend) for matrix in matrices)


@contextmanager
def stage_loaders(placed: ModelPlan, backends: Mapping[Device, Backend]) -> Iterator[list[StageLoader]]:
    """One for each stage. The weights are whole once the block ends."""
    model = placed.model
    tensors = Requirements.of(needs for device in placed.devices for needs in placed.needs(device)).tensors
    fresh = tensors.difference(*(backend.loaded for backend in backends.values()))
    size = sum(tensor.nbytes for tensor in fresh if len(tensor.shape) > 1)
    with reporting(f"loading {model.file.path.name}", size, "B") as loaded, ExitStack() as loading:
        for device, backend in backends.items():
            wanted = Requirements.of(placed.needs(device)).tensors
            matrices = [tensor for tensor in wanted if len(tensor.shape) > 1 and tensor not in backend.loaded]
            loading.enter_context(backend.loading(_matrix_and_cache_bytes(placed, device, matrices)))
            backend.load_together(matrices, loaded.add)
        loaders = []
        for stage in placed.stages:
            loaders.append(StageLoader(model.file, backends[stage.device], placed.settings, loaded.add))
            if stage.host:
                host = StageLoader(model.file, backends[stage.host], placed.settings, loaded.add)
                loaders[-1].hosts.update(dict.fromkeys(stage.hosted, host))
                loaders[-1].assisted_layers, loaders[-1].cache_slots = (
                    placed.assisted_layers(stage),
                    stage.cache_slots,
                )
        yield loaders

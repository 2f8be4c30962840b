"""The CUDA back end. Its compiled PTX has been executed on a CPU, but it has not run on a GPU."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.backend import Backend, Mailbox, Step, Transfer, as_weight, rows_to_pack
from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.cpu import layout as cpu_layout
from longdraft.runtime.backends.cuda import layout
from longdraft.runtime.backends.cuda.cache import CacheFormat
from longdraft.runtime.backends.cuda.device import Card
from longdraft.runtime.backends.cuda.launcher import Launcher
from longdraft.runtime.backends.cuda.loading import WeightLoader
from longdraft.runtime.backends.cuda.offload import PinnedTransfer
from longdraft.runtime.backends.cuda.ops import CudaOps
from longdraft.runtime.backends.cuda.packing import Format, codebook, kernel_planes
from longdraft.runtime.backends.cuda.panels import grid_quads
from longdraft.runtime.backends.cuda.tiles import PANEL, Tiles, Tuned
from longdraft.runtime.backends.ops import Weight
from longdraft.runtime.backends.sizes import PAGE, round_up
from longdraft.runtime.backends.workspace import Workspace

_FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.int16, "f8_e4m3": torch.int8}


class CudaBackend(Backend):
    name = "cuda"
    panel_rows = PANEL
    ops: CudaOps
    works_alone = True

    def __init__(self, card: Card | None = None, tuned: Tuned | None = None) -> None:
        self.card = card = card or Card()
        self.device, self.description = card.device, f"{card.device} ({card.name}, sm_{card.capability})"
        tiles = Tiles(card.capability, tuned or Tuned.of(card.capability), card.driver_version)
        self._launch = Launcher(card, tiles.dependent_launch)
        self.workspace = Workspace(self.zeros)
        self.ops = CudaOps(self._launch, tiles, self.workspace)
        self._loader, self._is_loading = WeightLoader(card), False
        self._reserved = torch.empty(0, dtype=torch.uint8)  # the part of `loading`'s block that is still free
        self._codebooks: dict[tuple[object, str], Tensor] = {}
        self._transfers: dict[tuple[int, ...], Transfer] = {}

    @contextmanager
    def loading(self, planned_bytes: int = 0) -> Iterator[None]:
        # torch's allocator rounds up each tensor, which wastes over 300 MiB on a 7B model. So they share one block.
        self._reserved = torch.empty(planned_bytes, dtype=torch.uint8, device=self.device)
        self._is_loading = True
        try:
            yield
            self._loader.fill()
            self.card.release_cached_memory()
        finally:
            self._is_loading = False
            self._loader.discard()

    def load(self, tensor: StoredTensor) -> Weight:
        rows, is_stack = rows_to_pack(tensor, PANEL), len(tensor.shape) == 3
        if self.ops.tiles.uses_integers(tensor.type, is_stack):
            panels = self._loader.allocate_panels(rows, self._take)
            data: tuple[Tensor, ...]
            data = panels.view(tensor.shape[0], -1) if is_stack else panels, self._codebook(grid_quads, tensor.type)
        else:
            kind = Format.of(tensor.type, tensor.shape[-1], self.ops.tiles)
            planes = self._loader.allocate(rows, kind, self._take)
            data = *kernel_planes(kind, planes), self._codebook(codebook, tensor.type)
        if not self._is_loading:
            self._loader.fill()
        return as_weight(tensor, *data)

    def cache_slots(self, stack: StoredTensor, slots: int) -> Weight:
        """Room for some matrices of a quantized stack, each as large as it is in RAM."""
        matrix_bytes = cpu_layout.weight_bytes(stack.type, 1, *stack.shape[1:])
        memory = self._take(slots * matrix_bytes).view(slots, matrix_bytes)
        return as_weight(stack, memory, self._codebook(grid_quads, stack.type))

    def _codebook(self, make: Callable[[str], Tensor], type_name: str) -> Tensor:
        if (make, type_name) not in self._codebooks:
            self._codebooks[make, type_name] = self.constant(make(type_name))
        return self._codebooks[make, type_name]

    def _take(self, nbytes: int) -> Tensor:
        """Memory for a weight or a cache."""
        if nbytes > len(self._reserved):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        # The next one is aligned for wide loads.
        taken, self._reserved = self._reserved[:nbytes], self._reserved[round_up(nbytes, 32) :]
        return taken

    def after_loads(self, callback: Callable[[], object]) -> None:
        self._loader.after_queued(callback)

    def transfer(self, pairs: Sequence[tuple[Tensor, Tensor]], host: Backend) -> Transfer:
        if host.device.type != "cpu":
            return super().transfer(pairs, host)
        # The layers of a stage have the same buffers, so they share their pinned memory too.
        if (key := tuple(buffer.data_ptr() for pair in pairs for buffer in pair)) not in self._transfers:
            rows, words = len(pairs[0][0]), sum(here.stride(0) for here, _ in pairs)
            packet = self.workspace.get(layout.packet(rows, words))
            self._transfers[key] = PinnedTransfer(pairs, self._launch, self.card.mailbox, packet)
        return self._transfers[key]

    def _cache_memory(self, kind: CacheType, heads: int, head_size: int, pages: int) -> tuple[Tensor, ...]:
        def store(columns: int, dtype: torch.dtype) -> Tensor:
            memory = self._take(pages * heads * PAGE * columns * dtype.itemsize).zero_()
            return memory.view(dtype).view(pages, heads, PAGE, columns)

        if not kind.quantized:
            numbers = store(head_size, _FLOAT_TYPES[kind.name])
            return numbers, numbers, numbers  # the kernels take three tensors for any type
        form = CacheFormat.of(kind, head_size)
        low = store(head_size, torch.int8) if kind.bits == 8 else store(head_size * form.low_bits // 32, torch.int32)
        high = store(head_size // 32, torch.int32) if kind.bits > form.low_bits else low
        return low, high, store(form.numbers, torch.float16)

    def condition(self) -> str:
        return self.card.condition()

    def wait(self) -> None:
        self.card.wait()

    def capture(self, step: Step) -> Step:
        return self.card.capture(step)

    def mailbox(self, *shape: int) -> Mailbox:
        return self.card.mailbox(self.zeros(*shape, dtype=torch.int32))

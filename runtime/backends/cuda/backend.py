"""The CUDA back end. It has been interpreted and compiled, but it has not run on a GPU."""

import torch
from torch import Tensor

from gguf_loader.tensors import StoredTensor
from runtime.backends.backend import Backend, Mailbox, Step, as_weight, in_whole_panels
from runtime.backends.cache_types import CACHE_BLOCK, CacheType
from runtime.backends.cuda.device import Card
from runtime.backends.cuda.ops import CudaOps
from runtime.backends.cuda.packing import lookup_table, repack
from runtime.backends.cuda.tiles import PANEL, Tiles, Tuned
from runtime.backends.ops import Weight


class CudaBackend(Backend):
    name = "cuda"
    ops: CudaOps
    works_alone = True

    def __init__(self, card: Card | None = None, tuned: Tuned | None = None) -> None:
        self._card = card = card or Card()
        self.device, self.description = card.device, f"{card.device} ({card.name}, sm_{card.capability})"
        self.ops = CudaOps(card, Tiles(card.capability, tuned or Tuned.of(card.capability)), self.zeros)
        self._tables: dict[str, Tensor] = {}

    def load(self, tensor: StoredTensor) -> Weight:
        step = self.ops.tiles.step_columns(tensor.type, tensor.shape[-1])
        planes = repack(in_whole_panels(tensor, PANEL), step, self.device)
        if tensor.type not in self._tables:
            self._tables[tensor.type] = self.constant(lookup_table(tensor.type))
        return as_weight(tensor, *planes, self._tables[tensor.type])

    def _cache_memory(self, kind: CacheType, heads: int, head_size: int, capacity: int) -> tuple[Tensor, ...]:
        if not kind.quantized:
            return (
                self.zeros(heads, capacity, head_size, dtype=torch.float16 if kind.bits == 16 else torch.float32),
            ) * 2
        codes = self.zeros(heads, capacity, head_size * kind.bits // 8, dtype=torch.int8)
        return codes, self.zeros(heads, capacity, head_size // CACHE_BLOCK, dtype=torch.float16)

    def condition(self) -> str:
        return self._card.condition()

    def wait(self) -> None:
        self._card.wait()

    def capture(self, step: Step) -> Step:
        return self._card.capture(step)

    def mailbox(self, *shape: int) -> Mailbox:
        return self._card.mailbox(self.zeros(*shape, dtype=torch.int32))

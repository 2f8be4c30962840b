"""The CUDA back end, on one device. It has been interpreted and compiled, but it has not run on a GPU."""

import torch

from gguf_loader.header import StoredTensor
from runtime.backends.backend import Backend, Mailbox, Step
from runtime.backends.cuda.device import Card
from runtime.backends.cuda.ops import CudaOps
from runtime.backends.cuda.packing import repack
from runtime.backends.ops import Weight


class CudaBackend(Backend):
    name = "cuda"
    ops: CudaOps

    def __init__(self, card: Card | None = None) -> None:
        self._card = card = card or Card()
        self.device, self.description = card.device, f"cuda ({card.name}, sm_{card.capability})"
        self.ops = CudaOps(card, self.zeros)

    def load(self, tensor: StoredTensor) -> Weight:
        columns = tensor.shape[-1]
        planes = repack(tensor, self.ops.tiles.step_columns(tensor.type, columns), self.device)
        return Weight(tensor.name, tensor.type, tensor.rows, columns, tuple(planes))

    def capture(self, step: Step) -> Step:
        return self._card.capture(step)

    def mailbox(self, *shape: int) -> Mailbox:
        return self._card.mailbox(self.zeros(*shape, dtype=torch.int32))

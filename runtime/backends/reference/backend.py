"""The reference back end. It is slow, and its library products don't give the same bits at every step width."""

import torch
from torch import Tensor

from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.backend import Backend, Step, as_weight
from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.ops import Weight
from longdraft.runtime.backends.reference.ops import ReferenceOps
from longdraft.runtime.backends.sizes import PAGE


class ReferenceBackend(Backend):
    name = "reference"
    description = "reference (plain torch, float32)"
    device = torch.device("cpu")
    ops = ReferenceOps()
    captures = False

    def __init__(self, threads: int | None = None) -> None:
        if threads:
            torch.set_num_threads(threads)

    def load(self, tensor: StoredTensor) -> Weight:
        return as_weight(tensor, torch.from_numpy(tensor.read_floats()))

    def _cache_memory(self, kind: CacheType, heads: int, head_size: int, pages: int) -> tuple[Tensor, ...]:
        return (torch.empty(pages, heads, PAGE, head_size),)

    def capture(self, step: Step) -> Step:
        return step

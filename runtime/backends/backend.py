"""What a back end offers besides its ops: memory, weights and capture."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader.blocks import ROW_SCALED_TYPES
from longdraft.gguf_loader.tensors import ScaledRows, StoredTensor
from longdraft.runtime.backends.batch_table import HEADER_WORDS
from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.host_tensor import torch_tensor, type_name
from longdraft.runtime.backends.ops import Batch, KvCache, Ops, Store, Weight
from longdraft.runtime.backends.sizes import ROW_ALIGNMENT, ceil_div, round_up

if TYPE_CHECKING:
    from torch import Tensor

Step = Callable[[], None]


class StepAborted(Exception):
    """A step was given up halfway, as its caller asked."""


class Mailbox:
    """Int32 words that both the host and the device see. Here they are the same memory."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.host = tensor.numpy()

    def send(self, start: int = 0, stop: int | None = None) -> None:
        """Queue the host's words for the device. Leave them alone until the next `receive` of any mailbox."""

    def receive(self, stop: int | None = None) -> None:
        """Wait for the device, and fetch its words."""

    def request(self, stop: int | None = None) -> None:
        """With `await_request`, this is a `receive` that does not wait for what is queued between the two."""
        self.receive(stop)

    def await_request(self) -> None:
        pass


def padded_rows(rows: Tensor) -> Tensor:
    """A buffer of activations with its padding, so that any run of its rows is one stretch of memory."""
    return rows.as_strided((len(rows), rows.stride(0)), (rows.stride(0), 1))


def copy_rows(source: Tensor, target: Tensor, count: int) -> None:
    """torch orders this after the work queued on both devices. A strided copy between devices would allocate."""
    padded_rows(target)[:count].copy_(padded_rows(source)[:count])


class Transfer:
    """Carries a layer's inputs to the device that holds its experts, and their result back.

    Each pair is a buffer on this device and its twin on the other. The last pair holds the result.
    """

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._pairs = pairs

    def record(self, batch: Batch) -> None:
        """Called at the end of the captured step that writes the inputs."""

    def start(self, rows: int) -> None:
        """It comes before `send`. Work that is queued on this device in between does not delay the other."""

    def send(self, batch: Batch, host_batch: Batch, rows: int) -> None:
        host_batch.table[:HEADER_WORDS].copy_(batch.table[:HEADER_WORDS])  # experts read only the count of rows
        for here, there in self._pairs:
            copy_rows(here, there, rows)

    def bring_back(self, rows: int) -> None:
        here, there = self._pairs[-1]
        copy_rows(there, here, rows)


def as_weight(tensor: StoredTensor, *data: Tensor) -> Weight:
    rows, columns = tensor.shape[-2:]
    return Weight(tensor.name, tensor.type, rows, columns, data, tensor.rows // rows)


def rows_to_pack(tensor: StoredTensor, panel: int) -> StoredTensor:
    """The rows as a repacker reads them. Zeros follow each matrix of a stack, so that the next one starts a panel."""
    if len(tensor.shape) == 3:
        rows = tensor.shape[-2]
        tensor = tensor.picked(rows, range(round_up(rows, panel)))
    return ScaledRows.of(tensor) if tensor.type in ROW_SCALED_TYPES else tensor


class Backend(ABC):
    name: str
    description: str
    device: Any  # as its tensors name it
    ops: Ops
    captures = True
    panel_rows = 1  # of a matrix, which its layout keeps together
    works_alone = False  # whether a step goes on after the call that starts it has returned

    @cached_property
    def loaded(self) -> dict[StoredTensor, Weight]:
        """The weights on the device, so that layers and drafters which ask for the same one share it."""
        return {}

    @abstractmethod
    def load(self, tensor: StoredTensor) -> Weight:
        """Read a matrix, or a stack of them, into this back end's layout, without loss."""

    def some_rows(self, matrix: Weight, rows: range) -> Weight:
        """A view of a matrix that has no bias. The rows start a panel."""
        panels = slice(rows.start // self.panel_rows, ceil_div(rows.stop, self.panel_rows))
        data = tuple(part[panels] if part.ndim == 2 else part for part in matrix.data)  # a codebook has one axis
        return replace(matrix, rows=len(rows), data=data)

    @abstractmethod
    def capture(self, step: Step) -> Step:
        """Record the ops that `step` calls, and return a function that replays them. `step` may also be run.

        A recording holds addresses, not tensors. The caller must keep `step` for as long as it replays.
        """

    def loading(self, planned_bytes: int = 0) -> AbstractContextManager[None]:
        """Within this block `load` may return early. Its weights are whole once the block ends.

        `planned_bytes` is what the block's matrices and KV caches will take together.
        """
        return nullcontext()

    def load_together(  # noqa: B027
        self, matrices: Collection[StoredTensor], on_bytes: Callable[[int], object]
    ) -> None:
        """Told of all the matrices that a model's layers will ask for, a back end may put them in `loaded` at once."""

    def check_weights(self, are_suspect: bool = False) -> None:  # noqa: B027
        """Raise `RunFailure` if mapped weights have been damaged. It is quick, unless they `are_suspect`."""

    def after_loads(self, callback: Callable[[], object]) -> None:
        """Call back once the weights asked for so far have been read. This is for showing progress."""
        callback()

    def transfer(self, pairs: Sequence[tuple[Tensor, Tensor]], host: Backend) -> Transfer:
        return Transfer(pairs)

    def zeros(self, *shape: int, dtype: object = "float32") -> Tensor:
        import torch

        return torch.zeros(shape, dtype=getattr(torch, type_name(dtype)), device=self.device)

    def from_host(self, array: NDArray[Any]) -> Tensor:
        """A tensor that shares the array's memory, to be copied to the device."""
        return torch_tensor(array)

    def rows(self, count: int, columns: int) -> Tensor:
        """A buffer for activations."""
        return self.zeros(count, round_up(columns, ROW_ALIGNMENT))[:, :columns]

    def constant(self, values: Tensor | NDArray[Any]) -> Tensor:
        """A vector on the device, padded like a row."""
        vector = self.from_host(values) if isinstance(values, np.ndarray) else values
        return self.zeros(round_up(len(vector), ROW_ALIGNMENT), dtype=vector.dtype)[: len(vector)].copy_(vector)

    def new_cache(
        self, name: str, heads: int, head_size: int, pages: int, types: tuple[CacheType, CacheType]
    ) -> KvCache:
        keys, values = (Store(kind, self._cache_memory(kind, heads, head_size, pages)) for kind in types)
        return KvCache(name, heads, head_size, pages, keys, values)

    @abstractmethod
    def _cache_memory(self, kind: CacheType, heads: int, head_size: int, pages: int) -> tuple[Tensor, ...]: ...

    def by_page(self, cache: KvCache) -> list[Tensor]:
        """Views of the cache, whose first axis is the page. The second follows the order of the positions."""
        tensors = dict.fromkeys((*cache.keys.data, *cache.values.data))
        return [tensor.transpose(1, 2) for tensor in tensors]  # here a store is [page, head, position, ...]

    def read_through(self, rows: Tensor) -> None:
        """Read a matrix as fast as the device can, and wait. This is for measuring bandwidth."""
        rows.sum().item()

    def abort_steps_when(self, condition: Callable[[], bool] | None) -> None:  # noqa: B027
        """Ask `condition` now and then during a step, and raise `StepAborted` if it holds. Only the CPU can do that."""

    def condition(self) -> str:
        """What to add to the report of a failure."""
        return ""

    def wait(self) -> None:  # noqa: B027
        """Return once the device has done all that was asked of it."""

    def mailbox(self, *shape: int) -> Mailbox:
        return Mailbox(self.zeros(*shape, dtype="int32"))

"""Lists what layers ask for, and reads nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.scratch import ExpertSizes, OpSizes, TransferSizes
from longdraft.runtime.backends.sizes import ROW_ALIGNMENT, round_up
from longdraft.runtime.models.loading import BatchKind, Layer, Loader, StateSpec
from longdraft.runtime.models.ngram_table import NgramTable
from longdraft.runtime.models.rope import Rope


class Buffer(NamedTuple):
    name: object
    columns: int
    is_short: bool


class Cache(NamedTuple):
    name: str
    heads: int
    kv_heads: int
    head_size: int
    window: int = 0
    has_pages: bool = True  # or else it reads another layer's, and has at most exact copies of its own


class OpCall(NamedTuple):
    sizes: OpSizes
    is_short: bool


@dataclass
class Requirements:
    tensors: set[StoredTensor] = field(default_factory=set)
    buffers: set[Buffer] = field(default_factory=set)
    caches: set[Cache] = field(default_factory=set)
    memories: set[tuple[str, StateSpec]] = field(default_factory=set)
    ops: set[OpCall] = field(default_factory=set)

    @classmethod
    def of(cls, many: Iterable[Requirements]) -> Requirements:
        many = list(many)
        return cls(*(set().union(*(getattr(one, each.name) for one in many)) for each in fields(cls)))

    @property
    def stacks(self) -> set[StoredTensor]:
        return {tensor for tensor in self.tensors if len(tensor.shape) == 3}

    @property
    def expert_sizes(self) -> ExpertSizes:
        """Only the requirements of one layer's experts have these sizes."""
        (sizes,) = (op.sizes for op in self.ops if isinstance(op.sizes, ExpertSizes))
        return sizes


class Unit(NamedTuple):
    """What devices share out."""

    needs: Requirements
    experts: dict[int, Requirements]  # by layer
    transfers: dict[int, Requirements]  # what each layer needs in their place, if its experts are on the CPU

    def at_home(self, hosted: frozenset[int] = frozenset()) -> list[Requirements]:
        by_layer = (self.transfers[index] if index in hosted else needs for index, needs in self.experts.items())
        return [self.needs, *by_layer]


class DryRunLoader(Loader):
    def __init__(self, file: ModelFile) -> None:
        super().__init__(file)
        self.needs = Requirements()
        self.experts: dict[int, Requirements] = {}
        self.transfers: dict[int, Requirements] = {}

    @classmethod
    def of(cls, file: ModelFile, ask: Callable[[Loader], object]) -> Unit:
        ask(dry_run := cls(file))
        return Unit(dry_run.needs, dry_run.experts, dry_run.transfers)

    def _weight(self, tensor: StoredTensor, bias: object, lora: object) -> None:
        self.needs.tensors.add(tensor)

    def _vector(self, tensor: StoredTensor, read: object) -> None:
        self.needs.tensors.add(replace(tensor, shape=(tensor.rows * tensor.shape[-1],), row_bytes=tensor.nbytes))

    def constant(self, values: object) -> Any:
        pass

    def filled(self, length: int, value: float) -> Any:
        pass

    def rows(self, name: object, columns: int, integers: bool = False, fill: float = 0) -> Any:
        self.needs.buffers.add(Buffer(name, columns, self.is_short))

    def looked_up(self, table: NgramTable) -> Any:
        self.rows(table, table.columns)

    def rotation(self, rope: Rope) -> Any:
        self.rows(rope, 2 * len(rope.frequencies))

    def cache(self, heads: int, kv_heads: int, head_size: int, window: int = 0) -> Any:
        self.needs.caches.add(Cache(self.prefix, heads, kv_heads, head_size, window))

    def shared_cache(self, owner: str, heads: int, kv_heads: int, head_size: int, window: int = 0) -> Any:
        self.under(owner).cache(heads, kv_heads, head_size, window)
        self.needs.caches.add(Cache(self.prefix, heads, kv_heads, head_size, window, has_pages=False))

    def memory(self, name: str, kind: StateSpec) -> Any:
        self.needs.memories.add((self.prefix + name, kind))

    def batch(self, which: BatchKind) -> Any:
        pass

    def movable(self, index: int, load: Callable[[Loader], Layer], sent: Callable[[Loader], object]) -> Layer:
        apart = self.under(self.prefix)
        apart.needs = self.transfers[index] = Requirements()
        sent(apart)
        apart.expect(TransferSizes(sum(round_up(buffer.columns, ROW_ALIGNMENT) for buffer in apart.needs.buffers)))
        apart.needs = self.experts[index] = Requirements()
        return load(apart)

    def expect(self, op: OpSizes) -> None:
        self.needs.ops.add(OpCall(op, self.is_short))

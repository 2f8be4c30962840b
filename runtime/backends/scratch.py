"""Describes the scratch buffers that an op needs between its own kernels, without importing torch.

A layer tells its loader the sizes of the ops that it will call. Each back end's `layout.py` turns those into `Scratch`
buffers. The memory plan adds them up, and the ops allocate the very same ones.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS, ROW_ALIGNMENT, BatchShape, round_up

_ITEM_BYTES = {"uint8": 1, "float16": 2, "float32": 4, "int32": 4, "int64": 8}


class Scratch(NamedTuple):
    """Equal descriptions stand for one buffer, which all the layers on a device share."""

    purpose: str
    shape: tuple[int, ...]
    dtype: str = "float32"

    @classmethod
    def rows(cls, purpose: str, count: int, columns: int) -> "Scratch":
        """Padded like a buffer of activations."""
        return cls(purpose, (count, round_up(columns, ROW_ALIGNMENT)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class LinearSizes:
    weight_type: str
    columns: int
    groups: int = 1  # above 1 for `linear_groups`


@dataclass(frozen=True)
class ExpertSizes:
    count: int
    used: int
    width: int
    hidden: int
    gate_type: str
    up_type: str
    down_type: str


@dataclass(frozen=True)
class CachedExpertSizes:
    """Of a layer whose experts a card caches."""

    used: int
    width: int


@dataclass(frozen=True)
class AttentionSizes:
    heads: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class SharedAttentionSizes:
    heads: int
    head_size: int


@dataclass(frozen=True)
class IndexerSizes:
    ratio: int  # positions for each entry that it scores


@dataclass(frozen=True)
class DeltaRuleSizes:
    columns: int


@dataclass(frozen=True)
class SamplerSizes:
    vocabulary: int


@dataclass(frozen=True)
class TransferSizes:
    words: int  # sent for each row to experts on the CPU


OpSizes = (
    LinearSizes
    | ExpertSizes
    | CachedExpertSizes
    | AttentionSizes
    | SharedAttentionSizes
    | IndexerSizes
    | DeltaRuleSizes
    | SamplerSizes
    | TransferSizes
)


def entry_scores(width: int, capacity: int, ratio: int) -> Scratch:
    return Scratch.rows("entry scores", width, capacity // ratio)


def convolved(shape: BatchShape, columns: int) -> Scratch:
    """The delta rule also goes over the committed rows that its state has not taken in yet."""
    return Scratch.rows("convolved", shape.width + shape.spans * MAX_SPAN_ROWS, columns)

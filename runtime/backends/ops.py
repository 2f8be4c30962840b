"""The operations that models are written against, and the things they act on.

Activations are float32 matrices with one row per token. An op touches only the live rows of its span, writes into
buffers that the caller planned, and gives each row a result that depends on that row and its history alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from runtime.backends.cache_types import CacheType

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Span:
    """The rows of a step. What changes between steps is in `state`, on the device, so no capture can freeze it."""

    state: Tensor  # int32: the position of the first row, and the number of live rows
    width: int  # the most rows that can be live


@dataclass(frozen=True)
class Weight:
    """A matrix [rows, columns], in the layout of the back end that loaded it."""

    name: str
    type: str
    rows: int
    columns: int
    data: tuple[Tensor, ...]


@dataclass(frozen=True)
class Store:
    """Keys or values, in the layout of the back end that made them."""

    type: CacheType
    data: tuple[Tensor, ...]


@dataclass(frozen=True)
class KvCache:
    name: str
    heads: int
    head_size: int
    capacity: int
    keys: Store
    values: Store


@dataclass(frozen=True)
class Normed:
    """Stands for `x / sqrt(mean(x²) + eps) * scale`."""

    x: Tensor
    scale: Tensor
    eps: float


@dataclass(frozen=True)
class Gated:
    """Stands for `silu(gate) * x`."""

    x: Tensor
    gate: Tensor


@dataclass(frozen=True)
class Plain:
    x: Tensor


Source = Plain | Normed | Gated
Target = tuple[Weight, "Tensor"]


@dataclass(frozen=True)
class Rotation:
    """Feature i of a head becomes `x[i] * cos[i] + x[i ^ 1] * sin[i]`."""

    cos: Tensor
    sin: Tensor


class Ops(Protocol):
    def embed(self, span: Span, tokens: Tensor, table: Weight, out: Tensor) -> None:
        """Look up each row's token. `tokens` is the sequence, indexed by position."""

    def rotation(self, span: Span, turns: Tensor, magnitude: float, out: Rotation) -> None:
        """Work out each row's RoPE angles from float64 turns per position. `magnitude` scales the turned features."""

    def linear(self, span: Span, source: Source, targets: Sequence[Target], add: bool = False) -> None:
        """Multiply the source by each weight's transpose, and store the result or add it to the buffer."""

    def attend(self, span: Span, q: Tensor, k: Tensor, v: Tensor, turn: Rotation, cache: KvCache, out: Tensor) -> None:
        """Turn q and k, store k and v, and attend causally through the cache. q is overwritten."""

    def take_rows(self, span: Span, whole: Span, x: Tensor, out: Tensor) -> None:
        """Copy the rows of x, which belong to `whole`, at the positions of `span`."""

    def sample(self, span: Span, logits: Tensor, tokens: Tensor, settings: Tensor, picks: Tensor) -> None:
        """Pick each row's next token as `sampling_rule` describes."""

"""Checks every op's arguments before a back end sees them. Kernels take raw addresses and check nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from runtime.backends.ops import Gated, KvCache, Normed, Ops, Rotation, Source, Span, Target, Weight
from runtime.backends.sampling_rule import ID_BITS, SETTINGS_WORDS
from runtime.backends.sizes import ROW_ALIGNMENT, round_up
from runtime.errors import RunFailure


class GuardError(RunFailure):
    def __init__(self, place: str, subject: str, expected: object, got: object) -> None:
        super().__init__(f"guard in {place}: expected {subject} {expected}, got {got}")


class _Check:
    """The checks of one call."""

    def __init__(self, op: str, layer: str, device: torch.device, span: Span) -> None:
        self._place, self._device, self._width = f"{op} ({layer}) on {device}", device, span.width
        self.holds(span.width > 0, "a span", "of at least one row", span.width)
        self.vector("span", span.state, 2, torch.int32)

    def holds(self, condition: bool, subject: str, expected: object, got: object) -> None:
        if not condition:
            raise GuardError(self._place, subject, expected, got)

    def placed(self, name: str, *tensors: Tensor) -> None:
        for tensor in tensors:
            self.holds(tensor.device == self._device, f"{name} on", self._device, tensor.device)
            self.holds(tensor.numel() > 0, f"{name} with", "no empty dimension", tuple(tensor.shape))
            self.holds(tensor.stride(-1) == 1, f"{name} with a last stride of", 1, tensor.stride(-1))

    def vector(self, name: str, tensor: Tensor, length: int | None, dtype: torch.dtype = torch.float32) -> None:
        self.placed(name, tensor)
        self.holds(tensor.dtype == dtype, f"{name} of type", dtype, tensor.dtype)
        fits = tensor.ndim == 1 and length in (None, len(tensor))
        self.holds(fits, f"{name} of shape", f"({length or 'n'},)", tuple(tensor.shape))

    def matrix(self, name: str, tensor: Tensor, columns: int, dtype: torch.dtype) -> None:
        self.placed(name, tensor)
        self.holds(tensor.dtype == dtype, f"{name} of type", dtype, tensor.dtype)
        fits = tensor.ndim == 2 and len(tensor) >= self._width and tensor.shape[1] == columns
        self.holds(fits, f"{name} of shape", f"({self._width} or more, {columns})", tuple(tensor.shape))

    def rows(self, columns: int, **buffers: Tensor) -> None:
        stride = round_up(columns, ROW_ALIGNMENT)
        for name, tensor in buffers.items():
            self.matrix(name, tensor, columns, torch.float32)
            self.holds(tensor.stride(0) == stride, f"{name} with a row stride of", stride, tensor.stride(0))


class GuardedOps:
    def __init__(self, ops: Ops, device: torch.device) -> None:
        self._ops, self._device = ops, device

    def embed(self, span: Span, tokens: Tensor, table: Weight, out: Tensor) -> None:
        check = _Check("embed", table.name, self._device, span)
        check.vector("tokens", tokens, None, torch.int32)
        check.placed("table", *table.data)
        check.rows(table.columns, out=out)
        self._ops.embed(span, tokens, table, out)

    def rotation(self, span: Span, turns: Tensor, magnitude: float, out: Rotation) -> None:
        check = _Check("rotation", "all layers", self._device, span)
        check.vector("turns", turns, None, torch.float64)
        check.rows(len(turns), cos=out.cos, sin=out.sin)
        self._ops.rotation(span, turns, magnitude, out)

    def linear(self, span: Span, source: Source, targets: Sequence[Target], add: bool = False) -> None:
        for weight, out in targets:
            check = _Check("linear", weight.name, self._device, span)
            check.placed("weight", *weight.data)
            check.rows(weight.columns, x=source.x)
            check.rows(weight.rows, out=out)
            if isinstance(source, Normed):
                check.vector("norm", source.scale, weight.columns)
            elif isinstance(source, Gated):
                check.rows(weight.columns, gate=source.gate)
        self._ops.linear(span, source, targets, add)

    def attend(self, span: Span, q: Tensor, k: Tensor, v: Tensor, turn: Rotation, cache: KvCache, out: Tensor) -> None:
        check = _Check("attend", cache.name, self._device, span)
        check.placed("cache", *cache.keys.data, *cache.values.data)
        shared = cache.heads * cache.head_size
        check.rows(shared, k=k, v=v)
        check.holds(q.shape[-1] % shared == 0, "q with a width that is a multiple of", shared, q.shape[-1])
        check.rows(q.shape[-1], q=q, out=out)
        check.rows(cache.head_size, cos=turn.cos, sin=turn.sin)
        self._ops.attend(span, q, k, v, turn, cache, out)

    def take_rows(self, span: Span, whole: Span, x: Tensor, out: Tensor) -> None:
        _Check("take_rows", "output", self._device, whole).rows(out.shape[-1], x=x)
        _Check("take_rows", "output", self._device, span).rows(out.shape[-1], out=out)
        self._ops.take_rows(span, whole, x, out)

    def sample(self, span: Span, logits: Tensor, tokens: Tensor, settings: Tensor, picks: Tensor) -> None:
        check = _Check("sample", "output", self._device, span)
        check.rows(logits.shape[-1], logits=logits)
        check.holds(logits.shape[1] <= 1 << ID_BITS, "a vocabulary of at most", 1 << ID_BITS, logits.shape[1])
        check.vector("tokens", tokens, None, torch.int32)
        check.vector("settings", settings, SETTINGS_WORDS, torch.int32)
        check.matrix("picks", picks, 2, torch.int32)
        self._ops.sample(span, logits, tokens, settings, picks)

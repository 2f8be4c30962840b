"""What a guard can ask of a buffer, and the error that it raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

from longdraft.runtime.backends.batch_table import table_words
from longdraft.runtime.backends.cache_types import q8_row_bytes
from longdraft.runtime.backends.host_tensor import type_name
from longdraft.runtime.backends.ops import (
    FEATURES,
    Batch,
    Candidates,
    Glu,
    Norm,
    Normed,
    RopeAngles,
    SigmoidGated,
    Source,
    Weight,
)
from longdraft.runtime.backends.sizes import MAX_CANDIDATES, PAGE, ROW_ALIGNMENT, round_up
from longdraft.runtime.errors import LastingFailure, RunFailure

if TYPE_CHECKING:
    from torch import Tensor


class GuardError(RunFailure):
    def __init__(self, place: str, subject: str, expected: object, got: object) -> None:
        super().__init__(f"guard in {place}: expected {subject} {expected}, got {got}")


class NotFinite(GuardError, LastingFailure):
    pass


class Check:
    """The checks of one call."""

    def __init__(self, op: str, layer: str, device: object, batch: Batch) -> None:
        self._place, self._device, self._width = f"{op} ({layer}) on {device}", device, batch.width
        self.holds(batch.width > 0, "a batch", "of at least one row", batch.width)
        self.vector("batch", batch.table, None, "int32")
        words = table_words(batch.shape)
        self.holds(len(batch.table) >= words, "a batch table with words up to", words, len(batch.table))
        self.placed("page table", batch.pages)
        self.holds(
            type_name(batch.pages.dtype) == "int32", "a page table of type", "int32", type_name(batch.pages.dtype)
        )
        is_table = batch.pages.ndim == 2 and batch.pages.shape[1] > 1
        self.holds(is_table, "a page table of shape", "(slots, 2 or more)", tuple(batch.pages.shape))
        self._slots = len(batch.pages)

    def holds(self, condition: bool, subject: str, expected: object, got: object) -> None:
        if not condition:
            raise GuardError(self._place, subject, expected, got)

    def placed(self, name: str, *tensors: Tensor) -> None:
        for tensor in tensors:
            self.holds(tensor.device == self._device, f"{name} on", self._device, tensor.device)
            self.holds(tensor.numel() > 0, f"{name} with", "no empty dimension", tuple(tensor.shape))
            self.holds(tensor.stride(-1) == 1, f"{name} with a last stride of", 1, tensor.stride(-1))

    def vector(self, name: str, tensor: Tensor, length: int | None, dtype: str = "float32") -> None:
        self.placed(name, tensor)
        self.holds(type_name(tensor.dtype) == dtype, f"{name} of type", dtype, type_name(tensor.dtype))
        fits = tensor.ndim == 1 and length in (None, len(tensor))
        self.holds(fits, f"{name} of shape", f"({length or 'n'},)", tuple(tensor.shape))

    def matrix(self, name: str, tensor: Tensor, columns: int, dtype: str, rows: int | None = None) -> None:
        rows = rows or self._width
        self.placed(name, tensor)
        self.holds(type_name(tensor.dtype) == dtype, f"{name} of type", dtype, type_name(tensor.dtype))
        fits = tensor.ndim == 2 and len(tensor) >= rows and tensor.shape[1] == columns
        self.holds(fits, f"{name} of shape", f"({rows} or more, {columns})", tuple(tensor.shape))

    def rows(self, columns: int, dtype: str = "float32", **buffers: Tensor) -> None:
        """Whole buffers, whose rows are padded."""
        stride = round_up(columns, ROW_ALIGNMENT)
        for name, tensor in buffers.items():
            self.matrix(name, tensor, columns, dtype)
            self.holds(tensor.stride(0) == stride, f"{name} with a row stride of", stride, tensor.stride(0))

    def columns(self, columns: int, **buffers: Tensor) -> None:
        """Whole buffers, or some columns of one if they need no padding."""
        if columns % ROW_ALIGNMENT:
            self.rows(columns, "float32", **buffers)
        for name, tensor in buffers.items():
            self.matrix(name, tensor, columns, "float32")

    def multiple(self, subject: str, value: int, factor: int = ROW_ALIGNMENT) -> None:
        self.holds(value % factor == 0, f"{subject} that is a multiple of", factor, value)

    def slot_words(self, name: str, tensor: Tensor, columns: int) -> None:
        """A row of int32 words for each slot."""
        self.matrix(name, tensor, columns, "int32", self._slots)

    def slot_memory(self, name: str, tensor: Tensor, rows: int, columns: int, *types: str) -> None:
        self._memory(name, tensor, types)
        fits = tensor.ndim == 3 and tensor.shape[::2] == (self._slots, columns) and tensor.shape[1] >= rows
        self.holds(fits, f"{name} of shape", f"({self._slots}, {rows} or more, {columns})", tuple(tensor.shape))

    def paged_memory(self, name: str, tensor: Tensor, ratio: int, columns: int, may_be_q8: bool = False) -> None:
        """It has a row for every `ratio` positions."""
        self._memory(name, tensor, ("float16", "int8") if may_be_q8 else ("float16",))
        columns = q8_row_bytes(columns) if tensor.element_size() == 1 else columns
        self.holds(PAGE % ratio == 0, f"{name} with a ratio that divides", PAGE, ratio)
        fits = tensor.shape[1:] == (columns,) and len(tensor) % (PAGE // ratio) == 0
        self.holds(fits, f"{name} of shape", f"(a multiple of {PAGE // ratio}, {columns})", tuple(tensor.shape))

    def _memory(self, name: str, tensor: Tensor, types: tuple[str, ...]) -> None:
        self.placed(name, tensor)
        self.holds(
            type_name(tensor.dtype) in ("float32", *types), f"{name} of type", "float32", type_name(tensor.dtype)
        )
        self.holds(tensor.is_contiguous(), f"{name} that is", "contiguous", "gaps in it")

    def candidates(self, found: Candidates, vocabulary: int) -> None:
        count, most = found.ids.shape[-1], min(MAX_CANDIDATES, vocabulary)
        self.holds(count <= most, "candidates up to", most, count)
        self.rows(count, "int32", ids=found.ids)
        self.rows(count, logits=found.logits)
        self.rows(1, "int32", slots=found.slots)
        if features := found.features:
            self.vector("scale", features.scale, FEATURES)
            self.vector("bias", features.bias, FEATURES)
            self.rows(count * ROW_ALIGNMENT, features=features.out)

    def weight(self, weight: Weight) -> None:
        self.placed("weight", *weight.data)
        self.holds(weight.count == 1, "a stack of", 1, weight.count)
        if weight.bias is not None:
            self.vector("bias", weight.bias, weight.rows)

    def stack(self, stack: Weight, count: int) -> None:
        self.placed("weight", *stack.data)
        self.holds(stack.count == count, "a stack of", count, stack.count)
        if (bias := stack.bias) is not None:
            self.placed("bias", bias)
            self.holds(type_name(bias.dtype) == "float32", "bias of type", "float32", type_name(bias.dtype))
            self.holds(bias.shape == (count, stack.rows), "bias of shape", (count, stack.rows), tuple(bias.shape))
            stride = round_up(stack.rows, ROW_ALIGNMENT)
            self.holds(bias.stride(0) == stride, "bias with a row stride of", stride, bias.stride(0))

    def source(self, source: Source, columns: int) -> None:
        self.columns(columns, x=source.x)
        if isinstance(source, Normed):
            self.vector("norm", source.scale, columns)
        if isinstance(source, Glu | SigmoidGated):
            self.columns(columns, gate=source.gate)
        if isinstance(source, Glu) and source.share is not None:
            self.rows(1, share=source.share)
        if isinstance(source, Glu) and source.head_norm:
            self.vector("norm", source.head_norm.scale, None)
            self.multiple("a head size", len(source.head_norm.scale))
            self.multiple("x with a width", columns, len(source.head_norm.scale))

    def head(self, size: int, angles: RopeAngles | None, *norms: Norm | None) -> None:
        for norm in filter(None, norms):
            self.vector("norm", norm.scale, size)
        if angles:
            rope_dims = angles.cos.shape[-1]
            self.rows(rope_dims, cos=angles.cos, sin=angles.sin)
            fits = rope_dims == size or (rope_dims < size and rope_dims % ROW_ALIGNMENT == 0)
            self.holds(fits, "angles for whole vectors of a head of", size, rope_dims)

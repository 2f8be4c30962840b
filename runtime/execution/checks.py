"""What a guard can ask of a buffer, and the error that it raises."""

import torch
from torch import Tensor

from runtime.backends.ops import Batch, Glu, Norm, Normed, RopeAngles, SigmoidGated, Source, Weight
from runtime.backends.sizes import ROW_ALIGNMENT, round_up
from runtime.errors import LastingFailure, RunFailure


class GuardError(RunFailure):
    def __init__(self, place: str, subject: str, expected: object, got: object) -> None:
        super().__init__(f"guard in {place}: expected {subject} {expected}, got {got}")


class NotFinite(GuardError, LastingFailure):
    pass


class Check:
    """The checks of one call."""

    def __init__(self, op: str, layer: str, device: torch.device, batch: Batch) -> None:
        self._place, self._device, self._width = f"{op} ({layer}) on {device}", device, batch.width
        self.holds(batch.width > 0, "a batch", "of at least one row", batch.width)
        self.vector("batch", batch.table, 4, torch.int32)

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

    def rows(self, columns: int, dtype: torch.dtype = torch.float32, **buffers: Tensor) -> None:
        """Whole buffers, whose rows are padded."""
        stride = round_up(columns, ROW_ALIGNMENT)
        for name, tensor in buffers.items():
            self.matrix(name, tensor, columns, dtype)
            self.holds(tensor.stride(0) == stride, f"{name} with a row stride of", stride, tensor.stride(0))

    def columns(self, columns: int, **buffers: Tensor) -> None:
        """Whole buffers, or some columns of one if they need no padding."""
        if columns % ROW_ALIGNMENT:
            self.rows(columns, torch.float32, **buffers)
        for name, tensor in buffers.items():
            self.matrix(name, tensor, columns, torch.float32)

    def multiple(self, subject: str, value: int, factor: int = ROW_ALIGNMENT) -> None:
        self.holds(value % factor == 0, f"{subject} that is a multiple of", factor, value)

    def memory(self, name: str, tensor: Tensor, rows: int, columns: int, *types: torch.dtype) -> None:
        self.placed(name, tensor)
        self.holds(tensor.dtype in (torch.float32, *types), f"{name} of type", torch.float32, tensor.dtype)
        fits = tensor.is_contiguous() and len(tensor) >= rows and tensor.shape[1:] == (columns,)
        self.holds(fits, f"{name} of shape", f"({rows} or more, {columns})", tuple(tensor.shape))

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
            self.holds(bias.dtype == torch.float32, "bias of type", torch.float32, bias.dtype)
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

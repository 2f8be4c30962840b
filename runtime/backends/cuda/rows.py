"""Kernels that handle a row of activations in one program."""

import triton
import triton.language as tl


@triton.jit
def stage(
    span: tl.tensor,
    x: tl.tensor,
    other: tl.tensor,
    stride: tl.tensor,
    eps: tl.tensor,
    staged: tl.tensor,
    staged_stride: tl.tensor,
    row_scales: tl.tensor,
    columns: tl.tensor,
    SOURCE: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """Apply the norm or the gate in `other`. Then scale by a power of two, so that any row fits float16."""
    row = tl.program_id(0)
    if row < tl.load(span + 1):
        column = tl.arange(0, SIZE)
        inside = column < columns
        values = tl.load(x + row * stride + column, inside, 0.0)
        if SOURCE == "Normed":
            values = values * tl.rsqrt(tl.sum(values * values) / columns + eps) * tl.load(other + column, inside, 0.0)
        if SOURCE == "Gated":
            gate = tl.load(other + row * stride + column, inside, 0.0)
            values *= gate / (1.0 + tl.exp(tl.minimum(-gate, 80.0)))
        exponent = tl.maximum(tl.max(values.to(tl.int32, bitcast=True) & 0x7F800000) - (10 << 23), 1 << 23)
        tl.store(row_scales + row, exponent.to(tl.float32, bitcast=True))
        scaled = values * ((254 << 23) - exponent).to(tl.float32, bitcast=True)
        tl.store(staged + row * staged_stride + column, scaled.to(staged.dtype.element_ty), column < staged_stride)


@triton.jit
def take_rows(
    span: tl.tensor, whole: tl.tensor, x: tl.tensor, out: tl.tensor, stride: tl.tensor, SIZE: tl.constexpr
) -> None:
    row = tl.program_id(0)
    if row < tl.load(span + 1):
        column = tl.arange(0, SIZE)
        values = tl.load(x + (tl.load(span) - tl.load(whole) + row) * stride + column, column < stride)
        tl.store(out + row * stride + column, values, column < stride)

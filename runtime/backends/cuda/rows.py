"""Kernels that handle a row of activations, or a head of one, in one program."""

import triton
import triton.language as tl

from longdraft.runtime.backends.cuda.batch import (
    FIRST_POSITION,
    FIRST_ROW,
    SOURCE,
    SPAN_SLOT,
    entry_rows,
    live_rows,
    position_of,
    row_record,
    slot_of,
    span_end,
    span_of,
)
from longdraft.runtime.backends.cuda.cache import narrowed, write_q8_row
from longdraft.runtime.backends.cuda.ordering import wait_for_inputs


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp(tl.where(x < -80.0, 80.0, -x)))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 1e-3, small - small * small * 0.5, tl.log(1.0 + small))


@triton.jit
def normed(x: tl.tensor, scales: tl.tensor, eps: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    """One head, padded with zeros. Without scales it stays as it is."""
    if scales is not None:
        feature = tl.arange(0, x.shape[0])
        x = x * tl.rsqrt(tl.sum(x * x) / HEAD + eps) * tl.load(scales + feature, feature < HEAD, 0.0)
    return x


@triton.jit
def apply_rope(x: tl.tensor, cos: tl.tensor, sin: tl.tensor, HEAD: tl.constexpr, ROPE_DIMS: tl.constexpr) -> tl.tensor:
    """Turn the last features of one head by a row's angles."""
    FEATURES: tl.constexpr = x.shape[0]
    index = tl.arange(0, FEATURES) - (HEAD - ROPE_DIMS)
    inside = (index >= 0) & (index < ROPE_DIMS)
    even, odd = tl.split(tl.reshape(x, (FEATURES // 2, 2)))
    swapped = tl.reshape(tl.join(odd, even), (FEATURES,))
    return x * tl.load(cos + index, inside, 1.0) + swapped * tl.load(sin + index, inside, 0.0)


@triton.jit
def per_head(
    batch: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    ROPE_DIMS: tl.constexpr,
    HEAD: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        column, inside = tl.program_id(1) * HEAD + tl.arange(0, SIZE), tl.arange(0, SIZE) < HEAD
        values = normed(tl.load(x + row * stride + column, inside, 0.0), scales, eps, HEAD)
        if ROPE_DIMS > 0:
            values = apply_rope(values, cos + row * ROPE_DIMS, sin + row * ROPE_DIMS, HEAD, ROPE_DIMS)
        tl.store(out + row * out_stride + column, values, inside)


@triton.jit
def remember(
    batch: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    ring: tl.tensor,
    COLUMNS: tl.constexpr,
    LENGTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        position, column = position_of(batch, row), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
        fits = position + LENGTH >= span_end(span_of(batch, row))  # a long span leaves only its last rows
        values = narrowed(tl.load(x + row * stride + column, column < COLUMNS), ring.dtype.element_ty)
        target = ring_row(ring, slot_of(batch, row), position, COLUMNS, LENGTH)
        tl.store(target + column, values, fits & (column < COLUMNS))


@triton.jit
def store_entries(
    batch: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    entries: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    ROW_LENGTH: tl.constexpr,
    Q8: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        column = tl.arange(0, SIZE)
        place = entry_rows(pages + slot_of(batch, row) * page_stride, position_of(batch, row), row >= 0, 1)
        values = tl.load(x + row * stride + column, column < COLUMNS, 0.0)
        target = entries + place.to(tl.int64) * ROW_LENGTH
        if entries.dtype.element_ty == tl.int8:
            write_q8_row(target, values, Q8)
        else:
            tl.store(target + column, narrowed(values, entries.dtype.element_ty), column < COLUMNS)


@triton.jit
def ring_row(
    rings: tl.tensor, slot: tl.tensor, position: tl.tensor, STRIDE: tl.constexpr, LENGTH: tl.constexpr
) -> tl.tensor:
    return rings + (slot.to(tl.int64) * LENGTH + position % LENGTH) * STRIDE


@triton.jit
def recalled(
    position: tl.tensor,
    span: tl.tensor,
    x: tl.tensor,
    rings: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    STRIDE: tl.constexpr,
    LENGTH: tl.constexpr,
) -> tl.tensor:
    """Values of a row that is in x, if the span has it, or else in the ring. They are zero before position 0."""
    first = tl.load(span + FIRST_POSITION)
    in_step = x + (tl.load(span + FIRST_ROW) + position - first) * STRIDE
    in_ring = ring_row(rings, tl.load(span + SPAN_SLOT), position, STRIDE, LENGTH)
    fresh = tl.load(in_step + column, inside & (position >= first), 0.0)
    older = tl.load(in_ring + column, inside & (position < first) & (position >= 0), 0.0)
    return tl.where(position >= first, fresh, older)


@triton.jit
def take_rows(
    batch: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    columns: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        column = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
        values = tl.load(x + tl.load(row_record(batch, row) + SOURCE) * stride + column, column < columns)
        tl.store(out + row * out_stride + column, values, column < columns)


@triton.jit
def scatter(
    batch: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        index = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
        values = tl.load(x + row * stride + index, index < count)
        tl.store(out + row * out_stride + tl.load(columns + index, index < count, 0), values, index < count)


@triton.jit
def rescale(
    batch: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    factor: tl.tensor,
    slope: tl.tensor,
    gain: tl.tensor,
    gate: tl.tensor,
    gate_stride: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    CENTERS: tl.constexpr,
    PERIOD: tl.constexpr,
    ADD: tl.constexpr,
    CAP: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """As `Rescale` describes. A program has BLOCK columns, which it norms together."""
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        column = tl.program_id(1) * BLOCK + tl.arange(0, SIZE)
        inside = (column < COLUMNS) & (tl.arange(0, SIZE) < BLOCK)
        y = tl.load(x + row * stride + column, inside, 0.0)
        if gate is not None:
            gates = tl.load(gate + row * gate_stride + column, inside, 0.0)
            y *= gates * sigmoid(gates)
        if CENTERS:
            y -= tl.sum(y) / COLUMNS
        if scales is not None:
            y = normed(y, scales + tl.program_id(1) * BLOCK, eps, BLOCK)
        y *= factor
        if PERIOD > 0:
            y *= 1.0 + slope * tl.log((position_of(batch, row) // PERIOD + 1).to(tl.float32))
        if ADD:
            y += tl.load(out + row * out_stride + column, inside, 0.0)
        if gain is not None:
            y *= tl.load(gain)
        if CAP > 0:  # the last term keeps the cap from hiding an infinity
            y = (sigmoid(y * (2.0 / CAP)) * 2.0 - 1.0) * CAP + y * 0.0
        tl.store(out + row * out_stride + column, y, inside)


@triton.jit
def short_convolution(
    batch: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    ring: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    STEPS: tl.constexpr,
    LENGTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    STRIDE: tl.constexpr = 3 * CHANNELS
    row = tl.program_id(0)
    if row < live_rows(batch):
        span, channel = span_of(batch, row), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
        inside, total = channel < CHANNELS, tl.zeros((SIZE,), tl.float32)
        for step in tl.static_range(STEPS):
            position = position_of(batch, row) - (STEPS - 1 - step)
            b = recalled(position, span, x, ring, channel, inside, STRIDE, LENGTH)
            v = recalled(position, span, x, ring, 2 * CHANNELS + channel, inside, STRIDE, LENGTH)
            total += b * v * tl.load(weights + step * CHANNELS + channel, inside, 0.0)
        c = tl.load(x + row * STRIDE + CHANNELS + channel, inside, 0.0)
        tl.store(out + row * CHANNELS + channel, total * c, inside)


@triton.jit
def dilated_convolution(
    batch: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    ring: tl.tensor,
    out: tl.tensor,
    CHANNELS: tl.constexpr,
    STEPS: tl.constexpr,
    DILATION: tl.constexpr,
    LENGTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        span, channel = span_of(batch, row), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
        inside, total = channel < CHANNELS, tl.zeros((SIZE,), tl.float32)
        for step in tl.static_range(STEPS):
            position = position_of(batch, row) - (STEPS - 1 - step) * DILATION
            values = recalled(position, span, x, ring, channel, inside, CHANNELS, LENGTH)
            total += values * tl.load(weights + step * CHANNELS + channel, inside, 0.0)
        target = out + row * CHANNELS + channel
        tl.store(target, tl.load(target, inside, 0.0) + total * sigmoid(total), inside)

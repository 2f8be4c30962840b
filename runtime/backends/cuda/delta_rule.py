"""Gated DeltaNet. A slot's state is [value head, key feature, value feature]."""

import triton
import triton.language as tl

from longdraft.runtime.backends.cuda.batch import (
    FIRST_POSITION,
    FIRST_ROW,
    FIRST_WORK_ROW,
    ROW_COUNT,
    SPAN_COUNT,
    SPAN_SLOT,
    STATE_AT,
    STATE_UNTIL,
    WORK_ROWS,
    locate_in_spans,
    of_each_span,
    span_end,
    span_record,
)
from longdraft.runtime.backends.cuda.ordering import wait_for_inputs
from longdraft.runtime.backends.cuda.rows import recalled, ring_row, sigmoid, softplus


@triton.jit
def convolve(
    batch: tl.tensor,
    x: tl.tensor,
    ring: tl.tensor,
    conv_weights: tl.tensor,
    conv_bias: tl.tensor,
    decay: tl.tensor,
    decay_bias: tl.tensor,
    eps: tl.tensor,
    work: tl.tensor,
    SPANS: tl.constexpr,
    STRIDE: tl.constexpr,
    LENGTH: tl.constexpr,
    STEPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Write one head of q, k or v, and its beta and decay, for one work row. Only Mamba-2 has `conv_bias`."""
    wait_for_inputs()
    work_row, head = tl.program_id(0), tl.program_id(1)
    if work_row < tl.load(batch + WORK_ROWS):
        ends = of_each_span(batch, FIRST_POSITION, SPANS) + of_each_span(batch, ROW_COUNT, SPANS)
        span, offset = locate_in_spans(batch, work_row, ends - of_each_span(batch, STATE_AT, SPANS))
        position, out = tl.load(span + STATE_AT) + offset, work + work_row * STRIDE
        channel = head * HEAD + tl.maximum(head - 2 * KEY_HEADS, 0) * (VALUE_SIZE - HEAD) + tl.arange(0, FEATURES)
        inside = tl.arange(0, FEATURES) < tl.where(head < 2 * KEY_HEADS, HEAD, VALUE_SIZE)
        total = tl.zeros((FEATURES,), tl.float32) if conv_bias is None else tl.load(conv_bias + channel, inside, 0.0)
        for step in tl.static_range(STEPS):
            values = recalled(position - (STEPS - 1 - step), span, x, ring, channel, inside, STRIDE, LENGTH)
            total += values * tl.load(conv_weights + step * CHANNELS + channel, inside, 0.0)
        total *= sigmoid(total)
        if head < 2 * KEY_HEADS:
            if conv_bias is None:
                total *= tl.rsqrt(tl.sum(total * total) + eps) * tl.where(head < KEY_HEADS, HEAD**-0.5, 1.0)
        else:
            own = head - 2 * KEY_HEADS
            beta, alpha = CHANNELS + own, (CHANNELS + STRIDE) // 2 + own
            time = recalled(position, span, x, ring, alpha, own >= 0, STRIDE, LENGTH) + tl.load(decay_bias + own)
            if conv_bias is None:
                tl.store(out + beta, sigmoid(recalled(position, span, x, ring, beta, own >= 0, STRIDE, LENGTH)))
            else:
                tl.store(out + beta, softplus(time))
            tl.store(out + alpha, tl.exp(tl.load(decay + own) * softplus(time)))
        tl.store(out + channel, total, inside)


@triton.jit
def recur(
    batch: tl.tensor,
    x: tl.tensor,
    ring: tl.tensor,
    work: tl.tensor,
    saved: tl.tensor,
    skip: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUES: tl.constexpr,
    LENGTH: tl.constexpr,
    RING_COLUMNS: tl.constexpr,
    KEY_RUN: tl.constexpr,
) -> None:
    """Value features are independent, so a program keeps the state of some in registers through all positions.

    `convolve` has finished with the ring, so each program also puts RING_COLUMNS of the input rows into it.
    """
    wait_for_inputs()
    head = tl.program_id(1)
    if tl.program_id(2) < tl.load(batch + SPAN_COUNT):
        span = span_record(batch, tl.program_id(2))
        first, end, slot = tl.load(span + FIRST_POSITION), span_end(span), tl.load(span + SPAN_SLOT)
        state_at, state_until = tl.load(span + STATE_AT), tl.load(span + STATE_UNTIL)
        row_offset = tl.load(span + FIRST_ROW) - first  # from a position to its row
        work_offset = tl.load(span + FIRST_WORK_ROW) - state_at
        key, value = tl.arange(0, FEATURES), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
        head_state = saved + (slot.to(tl.int64) * tl.num_programs(1) + head) * (HEAD * VALUE_SIZE)
        own, inside = head_state + key[:, None] * VALUE_SIZE + value[None, :], key[:, None] < HEAD
        state = tl.load(own, inside & (state_at > 0), 0.0)
        for position in range(state_at, end):
            row = work + (position + work_offset) * STRIDE
            q = tl.load(row + head // KEY_RUN % KEY_HEADS * HEAD + key, key < HEAD, 0.0)
            k = tl.load(row + (KEY_HEADS + head // KEY_RUN % KEY_HEADS) * HEAD + key, key < HEAD, 0.0)
            v = tl.load(row + 2 * KEY_HEADS * HEAD + head * VALUE_SIZE + value)
            state *= tl.load(row + (CHANNELS + STRIDE) // 2 + head)
            change = (v - tl.sum(state * k[:, None], 0) if skip is None else v) * tl.load(row + CHANNELS + head)
            state += k[:, None] * change[None, :]
            result = tl.sum(state * q[:, None], 0)
            if skip is not None:  # as in Mamba-2
                result += v * tl.load(skip + head)
            tl.store(out + (position + row_offset) * out_stride + head * VALUE_SIZE + value, result, position >= first)
            if position + 1 == state_until:
                tl.store(own, state, inside)
        column = (head * tl.num_programs(0) + tl.program_id(0)) * RING_COLUMNS + tl.arange(0, RING_COLUMNS)
        for kept in range(tl.maximum(end - LENGTH, first), end):
            inputs = tl.load(x + (kept + row_offset) * STRIDE + column, column < STRIDE)
            tl.store(ring_row(ring, slot, kept, STRIDE, LENGTH) + column, inputs, column < STRIDE)

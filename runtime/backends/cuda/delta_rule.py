"""Gated DeltaNet. The state is [value head, key feature, value feature]."""

import triton
import triton.language as tl

from runtime.backends.cuda.ordering import wait_for_inputs
from runtime.backends.cuda.rows import recalled, sigmoid, softplus


@triton.jit
def convolve(
    batch: tl.tensor,
    x: tl.tensor,
    ring: tl.tensor,
    conv_weights: tl.tensor,
    decay: tl.tensor,
    decay_bias: tl.tensor,
    eps: tl.tensor,
    work: tl.tensor,
    STRIDE: tl.constexpr,
    LENGTH: tl.constexpr,
    STEPS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """Write one head of q, k or v, and its beta and decay, for a position from where the state stands."""
    wait_for_inputs()
    head, first = tl.program_id(1), tl.load(batch)
    position, out = tl.load(batch + 2) + tl.program_id(0), work + tl.program_id(0) * STRIDE
    if position < first + tl.load(batch + 1):
        channel, inside = head * HEAD + tl.arange(0, FEATURES), tl.arange(0, FEATURES) < HEAD
        total = tl.zeros((FEATURES,), tl.float32)
        for step in tl.static_range(STEPS):
            values = recalled(position - (STEPS - 1 - step), first, x, ring, channel, inside, STRIDE, LENGTH)
            total += values * tl.load(conv_weights + step * CHANNELS + channel, inside, 0.0)
        total *= sigmoid(total)
        if head < 2 * KEY_HEADS:
            total *= tl.rsqrt(tl.sum(total * total) + eps) * tl.where(head < KEY_HEADS, HEAD**-0.5, 1.0)
        else:
            own = head - 2 * KEY_HEADS
            beta, alpha = CHANNELS + own, (CHANNELS + STRIDE) // 2 + own
            tl.store(out + beta, sigmoid(recalled(position, first, x, ring, beta, own >= 0, STRIDE, LENGTH)))
            time = recalled(position, first, x, ring, alpha, own >= 0, STRIDE, LENGTH) + tl.load(decay_bias + own)
            tl.store(out + alpha, tl.exp(tl.load(decay + own) * softplus(time)))
        tl.store(out + channel, total, inside)


@triton.jit
def recur(
    batch: tl.tensor,
    x: tl.tensor,
    ring: tl.tensor,
    work: tl.tensor,
    saved: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
    VALUES: tl.constexpr,
    LENGTH: tl.constexpr,
    RING_COLUMNS: tl.constexpr,
) -> None:
    """Value features are independent, so a program keeps the state of some in registers through all positions.

    `convolve` has finished with the ring, so each program also puts RING_COLUMNS of the input rows into it.
    """
    wait_for_inputs()
    head, first, state_at, state_until = tl.program_id(1), tl.load(batch), tl.load(batch + 2), tl.load(batch + 3)
    key, value = tl.arange(0, FEATURES), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    own, inside = saved + (head * HEAD + key[:, None]) * HEAD + value[None, :], key[:, None] < HEAD
    state = tl.load(own, inside & (state_at > 0), 0.0)
    for position in range(state_at, first + tl.load(batch + 1)):
        row = work + (position - state_at) * STRIDE
        q = tl.load(row + head % KEY_HEADS * HEAD + key, key < HEAD, 0.0)
        k = tl.load(row + (KEY_HEADS + head % KEY_HEADS) * HEAD + key, key < HEAD, 0.0)
        v = tl.load(row + (2 * KEY_HEADS + head) * HEAD + value)
        state *= tl.load(row + (CHANNELS + STRIDE) // 2 + head)
        change = (v - tl.sum(state * k[:, None], 0)) * tl.load(row + CHANNELS + head)
        state += k[:, None] * change[None, :]
        result = tl.sum(state * q[:, None], 0)
        tl.store(out + (position - first) * out_stride + head * HEAD + value, result, position >= first)
        if position + 1 == state_until:
            tl.store(own, state, inside)
    column = (head * tl.num_programs(0) + tl.program_id(0)) * RING_COLUMNS + tl.arange(0, RING_COLUMNS)
    live = tl.load(batch + 1)
    for kept in range(tl.maximum(live - LENGTH, 0), live):
        inputs = tl.load(x + kept * STRIDE + column, column < STRIDE)
        tl.store(ring + (first + kept) % LENGTH * STRIDE + column, inputs, column < STRIDE)

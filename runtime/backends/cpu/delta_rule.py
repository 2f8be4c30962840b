"""Gated DeltaNet and Mamba-2. A slot's state is [value head, run of 16 value features, key feature, lane]."""

import math

from longdraft.runtime.backends.cpu.batch import BatchTable, Rings
from longdraft.runtime.backends.cpu.builder import F32, LANES, Value, vec
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import exp, inverse_root, sigmoid, silu, softplus, sum_of_squares

_SUMS = 4  # running sums in flight
_LINE = 4 * LANES
_PIECES = 4  # tiles in a row of the convolution


def convolve(k: Kernel, size: int, value_size: int, is_mamba: bool, steps: int) -> None:
    """Write q, k, v, beta and the decay, ready for `recur`, for each position from where the state stands."""
    batch = BatchTable(k)
    key_heads, value_heads, conv_bias, conv_weights, decay, decay_bias = k.words(6)
    eps, x, rings, work = k.number(), k.matrix(), Rings(k), k.matrix()
    span, tile = batch.tile_in_spans(lambda span: (span.end - span.state_at) * _PIECES)
    position = span.state_at + tile // _PIECES
    out = work[span.first_work_row + tile // _PIECES]
    heads = key_heads * 2 + value_heads

    def start_of(head: Value) -> Value:
        return head * (4 * size) + (head - key_heads * 2).at_least(0) * (4 * (value_size - size))

    channel_bytes = start_of(heads)
    earlier = [position - (steps - 1 - step) for step in range(steps)]
    inputs = [rings.recalled(at, span, x) for at in earlier]

    with k.loop(heads * (tile % _PIECES) // _PIECES, heads * (tile % _PIECES + 1) // _PIECES) as head:
        start = start_of(head)
        with k.loop(start, start_of(head + 1), _LINE) as offset:
            total = (conv_bias + offset).load(vec(F32)) if is_mamba else k.constant(vec(F32))
            for step, (at, row) in enumerate(zip(earlier, inputs, strict=True)):
                values = (at >= 0).choose((row + offset).load(vec(F32)), 0.0)
                total = k.fma(values, (conv_weights + channel_bytes * step + offset).load(vec(F32)), total)
            (out + offset).store(silu(k, total))
        with k.when(head < (0 if is_mamba else key_heads * 2)):
            factor = inverse_root(k, sum_of_squares(k, out + start, size) + eps)
            factor = (head < key_heads).choose(factor * (1 / math.sqrt(size)), factor)
            with k.loop(out + start, out + start + 4 * size, _LINE) as address:
                address.store(address.load(vec(F32)) * factor)

    gate_bytes = value_heads.ceil_div(LANES) * _LINE
    with k.when((tile % _PIECES).equals(0)), k.loop(0, gate_bytes, _LINE) as offset:
        beta, alpha = channel_bytes + offset, channel_bytes + gate_bytes + offset
        time = softplus(k, (inputs[-1] + alpha).load(vec(F32)) + (decay_bias + offset).load(vec(F32)))
        (out + beta).store(time if is_mamba else sigmoid(k, (inputs[-1] + beta).load(vec(F32))))
        (out + alpha).store(exp(k, (decay + offset).load(vec(F32)) * time))


def recur(k: Kernel, size: int, value_size: int, is_mamba: bool) -> None:
    """Value features are independent, so a run of 16 goes through all positions while its state is in the L1 cache."""
    batch = BatchTable(k)
    key_heads, value_heads, key_run, skip = k.words(4)
    states, work, out = k.matrix(), k.matrix(), k.matrix()
    tile = k.tile(batch.spans * value_heads)
    span, head = batch.span(tile // value_heads), tile % value_heads
    first, state_at, state_until, state = span.position, span.state_at, span.state_until, states[span.slot]
    key_head = head // key_run % key_heads
    q_at, k_at = key_head * (4 * size), (key_heads + key_head) * (4 * size)
    beta_at = (key_heads * (2 * size) + value_heads * value_size + head) * 4
    decay_at = beta_at + value_heads.ceil_div(LANES) * _LINE

    with k.loop(head * value_size, (head + 1) * value_size, LANES) as feature:
        saved = state + feature * (4 * size)
        with k.when(state_at.equals(0)), k.loop(saved, saved + size * _LINE, _LINE) as address:
            address.store(k.constant(vec(F32)))
        with k.loop(state_at, span.end) as position:
            row = work[span.first_work_row + position - state_at]
            before, after = ((at <= state_until).choose(saved, k.scratch) for at in (position, position + 1))
            beta, decay = (row + beta_at).load(F32), (row + decay_at).load(F32)
            value = (row + (key_heads * (2 * size) + feature) * 4).load(vec(F32))
            change = (value if is_mamba else value - _recall(k, size, before, row + k_at, saved) * decay) * beta
            result = _update(k, size, (before, after), decay, change, row + k_at, row + q_at)
            if is_mamba:
                result = k.fma(value, (skip + head * 4).load(F32), result)
            with k.when(position >= first):
                (out[span.first_row + position - first] + feature * 4).store(result)


def _recall(k: Kernel, size: int, state: Value, key: Value, saved: Value) -> Value:
    sums = [k.variable(vec(F32)) for _ in range(_SUMS)]
    with k.loop(0, size, _SUMS) as start:
        k.prefetch(saved + (start + size) * _LINE, _SUMS * _LINE)  # the next run
        for i, total in enumerate(sums):
            line = (state + (start + i) * _LINE).load(vec(F32))
            total.value = k.fma(line, (key + (start + i) * 4).load(F32), total.value)
    return sum((total.value for total in sums[1:]), sums[0].value)


def _update(
    k: Kernel, size: int, states: tuple[Value, Value], decay: Value, change: Value, key: Value, query: Value
) -> Value:
    (before, after), sums = states, [k.variable(vec(F32)) for _ in range(_SUMS)]
    with k.loop(0, size, _SUMS) as start:
        for i, total in enumerate(sums):
            kept = (before + (start + i) * _LINE).load(vec(F32)) * decay
            line = k.fma(change, (key + (start + i) * 4).load(F32), kept)
            (after + (start + i) * _LINE).store(line)
            total.value = k.fma(line, (query + (start + i) * 4).load(F32), total.value)
    return sum((total.value for total in sums[1:]), sums[0].value)

"""Attention in which heads share their keys: DeepSeek's, and Qwen's sparse form. A vector's lanes are 16 heads."""

import math
from collections.abc import Callable

from longdraft.gguf_loader.blocks import FLOAT_BYTES
from longdraft.runtime.backends.cpu.batch import BatchTable, PageTable, Rings, Span
from longdraft.runtime.backends.cpu.builder import F32, I32, I64, LANES, Value, Variable, vec
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import as_stored, exp, lanes_below, load_floats
from longdraft.runtime.backends.cpu.rows import norm_and_rope

_LINE = 4 * LANES
_KEYS = 8  # that are widened and scored together
_ENTRIES_PER_TILE = 256
_LOWEST = -(2**31)


def compress(k: Kernel, size: int, ratio: int, overlap: int, type_name: str) -> None:
    """A tile is one block that ends in a span."""
    batch, pages = BatchTable(k), PageTable(k)
    ape, rope_dims, scales = k.words(3)
    eps, x, rings = k.number(), k.matrix(), Rings(k)
    entries, cos, sin = (k.matrix() for _ in range(3))
    span, tile = batch.tile_in_spans(lambda span: span.end // ratio - span.position // ratio)
    block = span.position // ratio + tile
    end, half = (block + 1) * ratio, 4 * size * overlap

    def token(position: Value, offset: Value) -> tuple[Value, Value]:
        own = offset + (position // ratio + (overlap - 1) - block) * (4 * size)
        row = rings.recalled(position, span, x) + own
        return row.load(vec(F32)), (row + half).load(vec(F32)) + (ape + position % ratio * half + own).load(vec(F32))

    with k.loop(0, 4 * size, _LINE) as offset:
        peak, mass, total = k.variable(vec(F32), -math.inf), k.variable(vec(F32)), k.variable(vec(F32))
        with k.loop((end - ratio * overlap).at_least(0), end) as position:
            peak.value = peak.value.at_least(token(position, offset)[1])
        with k.loop((end - ratio * overlap).at_least(0), end) as position:
            value, score = token(position, offset)
            weight = exp(k, score - peak.value)
            mass.value, total.value = mass.value + weight, k.fma(value, weight, total.value)
        (k.scratch + offset).store(total.value / mass.value)
    last_row = span.first_row + end - 1 - span.position
    entry = entries[pages.entry_row(span.slot, block, ratio)]
    angles = rope_dims, cos[last_row], sin[last_row]
    norm_and_rope(k, k.scratch, k.constant(I64, size), (scales, eps), angles, k.scratch)
    with k.loop(0, size, LANES) as feature:
        pooled = (k.scratch + feature * 4).load(vec(F32))
        (entry + feature * FLOAT_BYTES[type_name]).store(as_stored(k, pooled, type_name))


def _transpose(k: Kernel, q: Value, heads: Value, size: int, out: Value) -> None:
    """Up to 16 heads, as [feature, head]. Lanes past the last head repeat it."""
    with k.loop(0, LANES) as lane, k.loop(0, size) as feature:
        value = (q + (lane.at_most(heads - 1) * size + feature) * 4).load(F32)
        (out + feature * _LINE + lane * 4).store(value)


def _widen(k: Kernel, address_of: Callable[[Value], Value], size: int, type_name: str, out: Value) -> None:
    with k.loop(0, _KEYS) as key:
        address = address_of(key)
        with k.loop(0, size, LANES) as feature:
            (out + (key * size + feature) * 4).store(
                load_floats(k, address + feature * FLOAT_BYTES[type_name], type_name)
            )


def _dots(k: Kernel, queries: Value, keys: Value, size: int, skipped: int = 0) -> list[Value]:
    """The first `skipped` features of each key have no partner in the queries."""
    sums = [k.variable(vec(F32)) for _ in range(_KEYS)]
    for start in range(0, _KEYS, k.isa.tokens):  # as many sums as the registers hold
        with k.loop(skipped, size) as feature:
            q = (queries + (feature - skipped) * _LINE).load(vec(F32))
            for key in range(start, start + k.isa.tokens):
                sums[key].value = k.fma(q, (keys + feature * 4 + 4 * key * size).load(F32), sums[key].value)
    return [total.value for total in sums]


def score_entries(k: Kernel, size: int, ratio: int, type_name: str) -> None:
    """Scores are written as integers that have the same order."""
    batch, pages = BatchTable(k), PageTable(k)
    heads, top = k.words(2)
    q, weights, keys, scores = (k.matrix() for _ in range(4))

    def tiles_per_row(span: Span) -> Value:
        return (span.end // ratio > top).choose((span.end // ratio).ceil_div(_ENTRIES_PER_TILE), 0)

    span, tile = batch.tile_in_spans(lambda span: span.rows * tiles_per_row(span))
    row, start = span.first_row + tile // tiles_per_row(span), tile % tiles_per_row(span) * _ENTRIES_PER_TILE
    visible, slot = (batch.row(row).position + 1) // ratio, span.slot
    widened, queries = k.scratch, k.scratch + 4 * _KEYS * size

    def key_address(entry: Value) -> Value:
        return keys[pages.entry_row(slot, entry, ratio)]

    with k.loop(0, heads, LANES) as head:
        _transpose(k, q[row] + head * (4 * size), heads - head, size, queries + head * (4 * size))
    with k.loop(start, (start + _ENTRIES_PER_TILE).at_most(visible), _KEYS) as entry:
        _widen(k, lambda key: key_address((entry + key).at_most(visible - 1)), size, type_name, widened)
        totals = [k.variable(vec(F32)) for _ in range(_KEYS)]
        with k.loop(0, heads, LANES) as head:
            weight = lanes_below(k, heads - head).choose((weights[row] + head * 4).load(vec(F32)), 0.0)
            for total, dot in zip(totals, _dots(k, queries + head * (4 * size), widened, size), strict=True):
                total.value = k.fma(dot.at_least(0.0), weight, total.value)
        bits = (k.vector([total.value.sum() for total in totals]) + 0.0).view(I32)  # which leaves one zero
        (scores[row] + entry * 4).store(bits ^ (bits.shift_signed(31) >> 1))


def select_entries(k: Kernel, ratio: int) -> None:
    batch, pages = BatchTable(k), PageTable(k)
    (top,) = k.words(1)
    scores, chosen = k.matrix(), k.matrix()
    row = k.tile(batch.live)
    visible = (batch.row(row).position + 1) // ratio

    def list_entry(place: Value, entry: Value) -> None:
        (chosen[row] + place * 4).store(pages.entry_row(batch.row(row).slot, entry, ratio).to(I32))

    def count_from(lowest: Value) -> Value:
        counts = k.variable(vec(I32))
        with k.loop(0, visible, LANES) as start:
            values = (scores[row] + start * 4).load(vec(I32))
            counts.value += ((values >= lowest.to(I32)) & lanes_below(k, visible - start)).to(I32, unsigned=True)
        return counts.value.sum().to(I64)

    with k.when(visible <= top):
        with k.loop(0, visible) as entry:
            list_entry(entry, entry)
        k.finish()
    bar = k.variable(I64, _LOWEST)  # rises, bit by bit, to the score of the last entry that is chosen
    with k.loop(0, 32) as bit:
        trial = bar.value + (k.constant(I64, 1 << 31) >> bit)
        bar.value = (count_from(trial) >= top).choose(trial, bar.value)
    above = (bar.value < -_LOWEST - 1).choose(count_from(bar.value + 1), 0)
    ties, taken = Variable(top - above), k.variable(I64)
    with k.loop(0, visible) as entry:
        score = (scores[row] + entry * 4).load(I32).to(I64)
        with k.when((score > bar.value) | (score.equals(bar.value) & (ties.value > 0))):
            list_entry(taken.value, entry)
            taken.value += 1
            ties.value -= score.equals(bar.value).to(I64, unsigned=True)


def attend_shared(k: Kernel, size: int, key_size: int, value_size: int, ratio: int, block: int, type_name: str) -> None:
    """A row's keys are a list of its own: its window, and then its entries."""
    batch, pages = BatchTable(k), PageTable(k)
    heads, sinks, reach, causal, top = k.words(5)
    q, out, window, entries, chosen = k.matrix(), k.matrix(), Rings(k), k.matrix(), k.matrix()
    groups = heads.ceil_div(LANES)
    tile = k.tile(batch.live * groups)
    row, head = tile // groups, tile % groups * LANES
    record = batch.row(row)
    slot, end = record.slot, record.position + 1
    oldest = (end - reach).at_least(0)
    recent = (causal > 0).choose(end, batch.span_of(record).end) - oldest
    visible = end // ratio
    listed = (visible // block).at_most(top) * block
    count = recent + listed + visible % block
    queries, output, widened = (k.scratch + part * size * _LINE for part in range(3))

    def address_of(key: Value) -> Value:
        address = Variable(window.row(slot, oldest + key))
        entry = key - recent
        is_listed = (chosen.address > 0) & (entry < listed)
        with k.when((entry >= 0) & is_listed):
            address.value = entries[(chosen[row] + entry // block * 4).load(I32).to(I64) * block + entry % block]
        with k.when((entry >= 0) & ~is_listed):
            address.value = entries[pages.entry_row(slot, visible - (count - key), ratio)]
        return address.value

    _transpose(k, q[row] + head * (4 * key_size), heads - head, key_size, queries)
    with k.loop(0, size * _LINE, _LINE) as offset:
        (output + offset).store(k.constant(vec(F32)))
    peak, mass = Variable((sinks + head * 4).load(vec(F32))), k.variable(vec(F32), 1)
    with k.loop(0, count, _KEYS) as start:
        _widen(k, lambda key: address_of((start + key).at_most(count - 1)), size, type_name, widened)
        dots = enumerate(_dots(k, queries, widened, size, size - key_size))
        scores = [(start + key < count).choose(dot * key_size**-0.5, -math.inf) for key, dot in dots]
        higher = peak.value
        for score in scores:
            higher = higher.at_least(score)
        kept, weights = exp(k, peak.value - higher), [exp(k, score - higher) for score in scores]
        peak.value, mass.value = higher, sum(weights, mass.value * kept)
        with k.loop(0, value_size) as feature:
            total = (output + feature * _LINE).load(vec(F32)) * kept
            for key, weight in enumerate(weights):
                total = k.fma(weight, (widened + feature * 4 + 4 * key * size).load(F32), total)
            (output + feature * _LINE).store(total)
    with k.loop(0, (heads - head).at_most(LANES)) as lane, k.loop(0, value_size) as feature:
        value = (output + feature * _LINE + lane * 4).load(F32) / mass.value[lane]
        (out[row] + ((head + lane) * value_size + feature) * 4).store(value)

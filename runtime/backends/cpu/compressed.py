"""Compresses tokens into entries, and chooses the entries that a row attends to."""

import math
from collections.abc import Callable

from longdraft.gguf_loader.blocks import FLOAT_BYTES
from longdraft.runtime.backends.cpu.attention_tile import SLAB, Query, Tile, multiply
from longdraft.runtime.backends.cpu.batch import BatchTable, PageTable, Rings, Span
from longdraft.runtime.backends.cpu.builder import F32, I32, I64, LANES, Value, Variable, vec
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import as_stored, exp, lanes_below
from longdraft.runtime.backends.cpu.rows import norm_and_rope
from longdraft.runtime.backends.cpu.vector_staging import VectorStaging

_LINE = 4 * LANES
_FEW_ROWS = 4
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


def score_entries(k: Kernel, size: int, ratio: int, type_name: str) -> None:
    """A tile is some entries for one row. Scores are written as integers that have the same order."""
    batch, pages = BatchTable(k), PageTable(k)
    heads, top = k.words(2)
    q, weights, keys, scores = (k.matrix() for _ in range(4))
    staging = VectorStaging(k, size, size, 0, type_name)
    # Each tile rounds the row's queries again, so a step with many rows takes larger tiles.
    per_tile = (batch.live > _FEW_ROWS).choose(k.constant(I64, 8 * _ENTRIES_PER_TILE), _ENTRIES_PER_TILE)

    def tiles_per_row(span: Span) -> Value:
        return (span.end // ratio > top).choose((span.end // ratio).ceil_div(per_tile), 0)

    span, number = batch.tile_in_spans(lambda span: span.rows * tiles_per_row(span))
    row, start = span.first_row + number // tiles_per_row(span), number % tiles_per_row(span) * per_tile
    visible = (batch.row(row).position + 1) // ratio
    end, totals = (start + per_tile).at_most(visible), scores[row]

    def key_address(entry: Value) -> Value:
        return keys[pages.entry_row(span.slot, entry.at_most(visible - 1), ratio)]

    with k.loop(start, end, LANES) as entry:
        (totals + entry * 4).store(k.constant(vec(F32)))
    with k.loop(0, heads, staging.sizes.most_queries) as first_head:
        tile = Tile(k, staging.sizes, (heads - first_head).at_most(staging.sizes.most_queries))
        with k.loop(0, tile.count) as index:
            query, head = tile.query(index), first_head + index
            tile.load_query(index, q[row] + head * (4 * size), size, 1, staging.is_integer)
            weight = (weights[row] + head * 4).load(F32)
            query.head_weight.store(weight * query.q_step.load(F32) if staging.is_integer else weight)
        with k.loop(start, end, SLAB) as first:
            _add_slab_scores(tile, staging, lambda key: key_address(first + key), totals + first * 4, end - first)
    with k.loop(start, end, LANES) as entry:
        bits = ((totals + entry * 4).load(vec(F32)) + 0.0).view(I32)  # which leaves one zero
        (totals + entry * 4).store(bits ^ (bits.shift_signed(31) >> 1))


def _add_slab_scores(
    tile: Tile, staging: VectorStaging, address_of: Callable[[Value], Value], totals: Value, keys_left: Value
) -> None:
    k, count, sums = tile.k, keys_left.at_most(SLAB), tile.query(0).scores
    with k.loop(0, count, LANES) as key:
        staging.stage(tile.staging, tile.steps, key, address_of)
    sums.store(k.constant(vec(F32, SLAB)))

    def add(query: Query, offset: Value, dots: Value) -> None:
        positive = (dots.to(F32) if staging.is_integer else dots).at_least(0.0)
        (sums + offset).store(k.fma(positive, query.head_weight.load(F32), (sums + offset).load(vec(F32))))

    block = staging.keys(tile.staging, k.constant(I64))
    multiply(tile, block, lambda query: query.rounded_q if staging.is_integer else query.q, add)
    with k.loop(0, count * 4, _LINE) as offset:
        own, steps, total = ((each + offset).load(vec(F32)) for each in (sums, tile.steps, totals))
        (totals + offset).store(k.fma(own, steps, total))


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

"""Kernels that move or reshape rows of activations."""

from longdraft.gguf_loader.blocks import FLOAT_BYTES
from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.backends.cpu.batch import BatchTable, PageTable, Rings
from longdraft.runtime.backends.cpu.builder import F32, I32, I64, LANES, Value, Variable, vec
from longdraft.runtime.backends.cpu.cache_codes import quantize
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import (
    as_stored,
    inverse_root,
    load_floats,
    log,
    sigmoid,
    silu,
    sum_of_squares,
)

_COPIED_ROWS = 16  # in a tile
_RESCALED_COLUMNS = 8192  # in a tile, so that threads share a row of logits
_READ_AHEAD = 3072  # bytes


def take_rows(k: Kernel) -> None:
    batch = BatchTable(k)
    (columns,) = k.words(1)
    x, out = k.matrix(), k.matrix()
    k.tile(k.constant(I64, 1))
    with k.loop(0, batch.live) as row:
        source = x[batch.row(row).source]
        with k.loop(0, columns * 4, 4 * LANES) as offset:
            (out[row] + offset).store((source + offset).load(vec(F32)))


def read_through(k: Kernel) -> None:
    (count,), x = k.words(1), k.matrix()
    row, seen = x[k.tile(count)], k.variable(vec(I32))
    with k.loop(row, row + x.row_bytes, 4 * LANES) as address:
        k.prefetch(address + _READ_AHEAD, 4 * LANES)
        seen.value |= address.load(vec(I32))
    k.scratch.store(seen.value)


def scatter(k: Kernel) -> None:
    live = BatchTable(k).live
    count, columns = k.words(2)
    x, out = k.matrix(), k.matrix()
    row = k.tile(live)
    with k.loop(0, count * 4, 4) as offset:
        (out[row] + (columns + offset).load(I32).to(I64) * 4).store((x[row] + offset).load(F32))


def remember(k: Kernel, source_type: str, type_name: str) -> None:
    batch = BatchTable(k)
    (columns,) = k.words(1)
    x, rings = k.matrix(), Rings(k)
    start = k.tile(batch.live.ceil_div(_COPIED_ROWS)) * _COPIED_ROWS
    with k.loop(start, (start + _COPIED_ROWS).at_most(batch.live)) as index:
        row = batch.row(index)
        target = rings.row(row.slot, row.position)
        fits = row.position + rings.length >= batch.span_of(row).end  # a long span leaves only its last rows
        with k.when(fits), k.loop(0, columns, LANES) as column:
            values = load_floats(k, x[index] + column * FLOAT_BYTES[source_type], source_type)
            (target + column * FLOAT_BYTES[type_name]).store(as_stored(k, values, type_name))


def store_entries(k: Kernel, columns: int, type_name: str) -> None:
    batch, pages = BatchTable(k), PageTable(k)
    x, entries = k.matrix(), k.matrix()
    index = k.tile(batch.live)
    target = entries[pages.entry_row(batch.row(index).slot, batch.row(index).position, 1)]
    if type_name == "Q8_0":
        quantize(k, x[index], columns, CACHE_TYPES["q8_0"], target, target + columns)
        return
    with k.loop(0, columns, LANES) as column:
        (target + column * FLOAT_BYTES[type_name]).store(
            as_stored(k, (x[index] + column * 4).load(vec(F32)), type_name)
        )


def norm_and_rope(
    k: Kernel, source: Value, size: Value, norm: tuple[Value, Value], angles: tuple[Value, Value, Value], target: Value
) -> None:
    """For one head. `norm` is the scales' address, or 0, and eps. `angles` is a count, and where cos and sin are."""
    (scales, eps), (rope_dims, cos, sin) = norm, angles
    factor, plain_bytes = inverse_root(k, sum_of_squares(k, source, size) / size.to(F32) + eps), (size - rope_dims) * 4
    with k.loop(0, size * 4, 4 * LANES) as offset:
        x = k.variable(vec(F32))
        x.value = (source + offset).load(vec(F32))
        with k.when(scales > 0):
            x.value = x.value * factor * (scales + offset).load(vec(F32))
        with k.when(offset >= plain_bytes):
            c, s = ((address + offset - plain_bytes).load(vec(F32)) for address in (cos, sin))
            x.value = k.fma(x.value, c, x.value.pick([i ^ 1 for i in range(LANES)]) * s)
        (target + offset).store(x.value)


def per_head(k: Kernel) -> None:
    live = BatchTable(k).live
    columns, size, scales = k.words(3)
    eps, x, out, (rope_dims,) = k.number(), k.matrix(), k.matrix(), k.words(1)
    cos, sin = k.matrix(), k.matrix()
    row = k.tile(live)
    with k.loop(0, columns * 4, size * 4) as head:
        norm_and_rope(k, x[row] + head, size, (scales, eps), (rope_dims, cos[row], sin[row]), out[row] + head)


def rescale(k: Kernel) -> None:
    """As `Rescale` describes. A step that is not wanted has the argument 0."""
    batch = BatchTable(k)
    columns, groups, scales = k.words(3)
    eps, factor, slope = k.number(), Variable(k.number()), k.number()
    period, add, gain = k.words(3)
    cap, x, out, gate = k.number(), k.matrix(), k.matrix(), k.matrix()
    tile_columns = (scales > 0).choose(columns // groups, _RESCALED_COLUMNS)
    tiles_per_row = columns.ceil_div(tile_columns)
    tile = k.tile(batch.live * tiles_per_row)
    row, start = tile // tiles_per_row, tile % tiles_per_row * tile_columns
    offsets = start * 4, (start + tile_columns).at_most(columns) * 4, 4 * LANES
    with k.when(gate.address > 0), k.loop(*offsets) as offset:
        (out[row] + offset).store((x[row] + offset).load(vec(F32)) * silu(k, (gate[row] + offset).load(vec(F32))))
    source = (gate.address > 0).choose(out[row], x[row])
    with k.when(scales > 0):
        squares = sum_of_squares(k, source + start * 4, tile_columns)
        factor.value *= inverse_root(k, squares / tile_columns.to(F32) + eps)
    with k.when(period > 0):
        periods = (batch.row(row).position // period + 1).to(F32)
        factor.value *= log(k, periods.spread())[0] * slope + 1.0
    with k.loop(*offsets) as offset:
        y = Variable((source + offset).load(vec(F32)) * factor.value)
        with k.when(scales > 0):
            y.value *= (scales + offset).load(vec(F32))
        with k.when(add > 0):
            y.value += (out[row] + offset).load(vec(F32))
        with k.when(gain > 0):
            y.value *= gain.load(F32)
        with k.when(cap > 0.0):  # the last term keeps the cap from hiding an infinity
            y.value = (sigmoid(k, y.value * 2.0 / cap) * 2.0 - 1.0) * cap + y.value * 0.0
        (out[row] + offset).store(y.value)


def center(k: Kernel) -> None:
    live = BatchTable(k).live
    (columns,) = k.words(1)
    x, out = k.matrix(), k.matrix()
    row, total = k.tile(live), k.variable(vec(F32))
    with k.loop(0, columns * 4, 4 * LANES) as offset:
        total.value += (x[row] + offset).load(vec(F32))
    mean = total.value.sum() / columns.to(F32)
    with k.loop(0, columns * 4, 4 * LANES) as offset:
        (out[row] + offset).store((x[row] + offset).load(vec(F32)) - mean)


def short_convolution(k: Kernel, steps: int) -> None:
    batch = BatchTable(k)
    channels, weights = k.words(2)
    x, rings, out = k.matrix(), Rings(k), k.matrix()
    index = k.tile(batch.live)
    row, channel_bytes = batch.row(index), channels * 4
    earlier = [row.position - (steps - 1 - step) for step in range(steps)]
    inputs = [rings.recalled(at, batch.span_of(row), x) for at in earlier]
    with k.loop(0, channel_bytes, 4 * LANES) as offset:
        total = k.constant(vec(F32))
        for step, (at, start) in enumerate(zip(earlier, inputs, strict=True)):
            product = (start + offset).load(vec(F32)) * (start + channel_bytes * 2 + offset).load(vec(F32))
            total = k.fma(
                (at >= 0).choose(product, 0.0), (weights + channel_bytes * step + offset).load(vec(F32)), total
            )
        (out[index] + offset).store(total * (x[index] + channel_bytes + offset).load(vec(F32)))


def dilated_convolution(k: Kernel, steps: int, dilation: int) -> None:
    batch = BatchTable(k)
    channels, weights = k.words(2)
    x, rings, out = k.matrix(), Rings(k), k.matrix()
    index = k.tile(batch.live)
    row, channel_bytes = batch.row(index), channels * 4
    earlier = [row.position - (steps - 1 - step) * dilation for step in range(steps)]
    inputs = [rings.recalled(at, batch.span_of(row), x) for at in earlier]
    with k.loop(0, channel_bytes, 4 * LANES) as offset:
        total = k.constant(vec(F32))
        for step, (at, start) in enumerate(zip(earlier, inputs, strict=True)):
            values = (at >= 0).choose((start + offset).load(vec(F32)), 0.0)
            total = k.fma(values, (weights + channel_bytes * step + offset).load(vec(F32)), total)
        (out[index] + offset).store((out[index] + offset).load(vec(F32)) + silu(k, total))

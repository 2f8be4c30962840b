"""Kernels that read packed weights.

An output is the sum of its segments in order, and a segment is a chain of dot products of one shape. A short step gives
each segment its own program, and a prompt step walks through them all. The additions are the same.
"""

import triton
import triton.language as tl

from runtime.backends.cuda import tiles

PANEL, TOKENS = tl.constexpr(tiles.PANEL), tl.constexpr(tiles.TOKENS)


@triton.jit
def _code_pairs(plane: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """[PANEL, STEP / 2] words, each with a piece of one code in either half."""
    WORDS: tl.constexpr = STEP * WIDTH // 32
    words = tl.load(
        plane + tile * (PANEL * WORDS) + tl.arange(0, PANEL)[:, None] * WORDS + tl.arange(0, WORDS)[None, :]
    )
    pairs = (words[:, :, None] >> (tl.arange(0, 16 // WIDTH) * WIDTH)[None, None, :]) & (((1 << WIDTH) - 1) * 0x10001)
    return tl.reshape(pairs, (PANEL, STEP // 2))


@triton.jit
def _per_group(
    numbers: tl.tensor, tile: tl.tensor, STEP: tl.constexpr, GROUP: tl.constexpr, EVERY: tl.constexpr
) -> tl.tensor:
    """[PANEL, STEP / GROUP], from an array that has a number for EVERY so many columns."""
    index = (tile * STEP + tl.arange(0, STEP // GROUP) * GROUP) // EVERY
    return tl.load(numbers + index[None, :] * PANEL + tl.arange(0, PANEL)[:, None]).to(tl.float32)


@triton.jit
def _unpack(
    planes: tl.tuple,
    tile: tl.tensor,
    TYPE: tl.constexpr,
    STEP: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    MINS: tl.constexpr,
) -> tl.tensor:
    """The [PANEL, STEP] weights of one tile. Tiles are counted along each panel in turn."""
    low, high, scales, mins, d, dmin = planes
    if LOW == 0:
        offsets = tl.arange(0, PANEL)[:, None] * STEP + tl.arange(0, STEP)[None, :]
        weights = tl.load(low + tile * (PANEL * STEP) + offsets)
        if weights.dtype == tl.bfloat16:
            weights = weights.to(tl.float32)
        weights = weights.to(TYPE)
    else:
        pairs = _code_pairs(low, tile, LOW, STEP) | 0x64006400  # as float16, each half is now 1024 + its code
        if HIGH > 0:
            pairs |= _code_pairs(high, tile, HIGH, STEP) << LOW
        halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)
        codes = (tl.reshape(halves, (PANEL, STEP // GROUP, GROUP)) - (1024.0 + ZERO)).to(TYPE)
        scale = _per_group(d, tile, STEP, GROUP, BLOCK)
        if GROUP < BLOCK:
            scale *= _per_group(scales, tile, STEP, GROUP, GROUP)
        grouped = codes * scale.to(TYPE)[:, :, None]
        if MINS:
            offset = _per_group(dmin, tile, STEP, GROUP, BLOCK) * _per_group(mins, tile, STEP, GROUP, GROUP)
            grouped -= offset.to(TYPE)[:, :, None]
        weights = tl.reshape(grouped, (PANEL, STEP))
    return weights


@triton.jit
def embed(
    span: tl.tensor,
    tokens: tl.tensor,
    planes: tl.tuple,
    out: tl.tensor,
    out_stride: tl.tensor,
    columns: tl.tensor,
    STEP: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    MINS: tl.constexpr,
) -> None:
    row, step = tl.program_id(0), tl.program_id(1)
    if row < tl.load(span + 1):
        token = tl.load(tokens + tl.load(span) + row)
        tile = (token // PANEL).to(tl.int64) * tl.num_programs(1) + step
        weights = _unpack(planes, tile, tl.float32, STEP, LOW, HIGH, ZERO, GROUP, BLOCK, MINS)
        values = tl.sum(tl.where(tl.arange(0, PANEL)[:, None] == token % PANEL, weights, 0.0), 0)
        column = step * STEP + tl.arange(0, STEP)
        tl.store(out + row * out_stride + column, values, column < columns)


@triton.jit
def _write(
    total: tl.tensor,
    token: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    rows: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    inside = (token < live) & (row < rows)
    result = total * tl.load(row_scales + token, token < live, 0.0)
    if ADD:
        result += tl.load(out + token * out_stride + row, inside, 0.0)
    tl.store(out + token * out_stride + row, result, inside)


# A step count of 1 would remove a loop, and Triton would then fold a segment's dot product into the running total.
@triton.jit(do_not_specialize=["steps", "segment_steps"])
def matmul(
    span: tl.tensor,
    planes: tl.tuple,
    x: tl.tensor,
    x_stride: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    segment_steps: tl.tensor,
    BATCHES: tl.constexpr,
    SPLIT: tl.constexpr,
    ADD: tl.constexpr,
    STEP: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    ZERO: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    MINS: tl.constexpr,
) -> None:
    """With SPLIT, a program does one segment, and `out` is [segment, token, row] for `add_segments` to read."""
    live, panel = tl.load(span + 1), tl.program_id(1)
    first_token, first_step, end_step = tl.program_id(0) * (BATCHES * TOKENS), 0, steps
    if SPLIT:
        first_token, first_step = 0, tl.program_id(0) * segment_steps
        end_step = tl.minimum(first_step + segment_steps, steps)
    if first_token < live:
        token = first_token + tl.arange(0, TOKENS)[None, :]
        row = panel * PANEL + tl.arange(0, PANEL)[:, None]
        inputs = x + token * x_stride + tl.arange(0, STEP)[:, None]
        zero = tl.zeros((PANEL, TOKENS), tl.float32)
        totals = (zero,) * BATCHES
        for start in range(first_step, end_step, segment_steps):
            sums = (zero,) * BATCHES
            for step in range(start, tl.minimum(start + segment_steps, steps)):
                tile = panel.to(tl.int64) * steps + step
                weights = _unpack(planes, tile, x.dtype.element_ty, STEP, LOW, HIGH, ZERO, GROUP, BLOCK, MINS)
                grown: tl.tuple = ()
                for batch in tl.static_range(BATCHES):
                    values = tl.load(
                        inputs + batch * TOKENS * x_stride + step * STEP, token + batch * TOKENS < live, 0.0
                    )
                    grown += (tl.dot(weights, values, sums[batch], input_precision="ieee"),)
                sums = grown
            added: tl.tuple = ()
            for batch in tl.static_range(BATCHES):
                added += (totals[batch] + sums[batch],)
            totals = added
        if SPLIT:
            tl.store(out + (tl.program_id(0) * TOKENS + token) * out_stride + row, totals[0], token < live)
        else:
            for batch in tl.static_range(BATCHES):
                _write(totals[batch], token + batch * TOKENS, row, live, rows, row_scales, out, out_stride, ADD)


@triton.jit
def add_segments(
    span: tl.tensor,
    parts: tl.tensor,
    part_stride: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    rows: tl.tensor,
    SEGMENTS: tl.constexpr,
    ADD: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    token, live = tl.program_id(0), tl.load(span + 1)
    if token < live:
        row = tl.program_id(1) * SIZE + tl.arange(0, SIZE)
        total = tl.zeros((SIZE,), tl.float32)
        for segment in tl.static_range(SEGMENTS):
            total += tl.load(parts + (segment * TOKENS + token) * part_stride + row, row < rows, 0.0)
        _write(total, token, row, live, rows, row_scales, out, out_stride, ADD)

"""Turns a tile of packed weights back into numbers, inside a kernel. Tiles are counted along each panel in turn."""

import triton
import triton.language as tl

from runtime.backends.cuda import tiles

PANEL = tl.constexpr(tiles.PANEL)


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
def _at(lines: tl.tensor, index: tl.tensor) -> tl.tensor:
    return tl.load(lines + index[None, :] * PANEL + tl.arange(0, PANEL)[:, None])


@triton.jit
def _small(lines: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[PANEL, len(index)] numbers of WIDTH bits."""
    return (_at(lines, index * WIDTH // 8).to(tl.int32) >> (index * WIDTH % 8).to(tl.int32)[None, :]) & (
        (1 << WIDTH) - 1
    )


@triton.jit
def _grid_values(planes: tl.tuple, table: tl.tensor, tile: tl.tensor, STEP: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    SPAN: tl.constexpr = F.looked_up
    index = tile * (STEP // SPAN) + tl.arange(0, STEP // SPAN)
    codes = _small(planes[0], index, 8)
    if F.high > 0:
        codes |= _small(planes[1], index, F.high) << 8
    place = tl.arange(0, SPAN)[None, None, :]
    sizes = tl.load(table + codes[:, :, None] * SPAN + place)
    return tl.where(((_small(planes[2], index, SPAN)[:, :, None] >> place) & 1) == 0, sizes, -sizes)


@triton.jit
def _values(planes: tl.tuple, table: tl.tensor, tile: tl.tensor, STEP: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """The levels less the zero point, as float16."""
    if F.looked_up > 1:
        values = _grid_values(planes, table, tile, STEP, F)
    else:
        pairs = _code_pairs(planes[0], tile, F.low, STEP)
        if F.high > 0:
            pairs |= _code_pairs(planes[1], tile, F.high, STEP) << F.low
        if F.looked_up == 1:
            values = tl.load(table + tl.join(pairs & 0xFFFF, pairs >> 16))
        else:
            # As float16, each half becomes 1024 + its code. The grid's depth is 1, but the compiler cannot know that.
            # So the number stays in a register, and one instruction can apply both it and the mask.
            pairs |= 0x64006400 * tl.num_programs(2)
            halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
            values = halves.to(tl.float16, bitcast=True) - (1024.0 + F.zero)
    return values


@triton.jit
def unpack(
    planes: tl.tuple, table: tl.tensor, tile: tl.tensor, TYPE: tl.constexpr, STEP: tl.constexpr, F: tl.constexpr
) -> tl.tensor:
    """The [PANEL, STEP] weights of one tile."""
    low, _, _, scales, mins, d, dmin = planes
    if F.low == 0:
        weights = tl.load(
            low + tile * (PANEL * STEP) + tl.arange(0, PANEL)[:, None] * STEP + tl.arange(0, STEP)[None, :]
        )
        if weights.dtype == tl.bfloat16:
            weights = weights.to(tl.float32)
        weights = weights.to(TYPE)
    else:
        GROUP: tl.constexpr = F.group
        group = tile * (STEP // GROUP) + tl.arange(0, STEP // GROUP)
        block = group // (F.block // GROUP)
        if d.dtype.element_ty == tl.uint8:
            power = _at(d, block).to(tl.int32)
            scale = tl.where(power < 2, (power + 1) << 21, (power - 1) << 23).to(tl.float32, bitcast=True)
        else:
            scale = _at(d, block).to(tl.float32) * F.d_factor
        if F.scale_bits > 0:
            scale *= (_small(scales, group, F.scale_bits).to(tl.int8) * F.scale_step + F.scale_base).to(tl.float32)
        grouped = tl.reshape(_values(planes, table, tile, STEP, F), (PANEL, STEP // GROUP, GROUP)).to(TYPE)
        grouped *= scale.to(TYPE)[:, :, None]
        if F.dmin:
            offset = _at(dmin, block).to(tl.float32)
            if F.mins:
                offset *= -_small(mins, group, F.scale_bits).to(tl.float32)
            grouped += offset.to(TYPE)[:, :, None]
        weights = tl.reshape(grouped, (PANEL, STEP))
    return weights

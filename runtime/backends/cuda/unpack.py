"""Turns a tile of packed weights back into numbers, inside a kernel. Tiles are counted along each panel in turn.

Most values here are pairs: an int32 whose halves belong to two neighbouring columns. One instruction serves both.

The form of this code matters. Triton must be able to unpack each value in the thread that hands it to the tensor cores,
and a small change can make it pass the whole tile through shared memory.
`python -m tests.support.cuda_report 90` shows that.
"""

import triton
import triton.language as tl

from longdraft.runtime.backends.cuda import tiles

PANEL = tl.constexpr(tiles.PANEL)
HALF_1024 = tl.constexpr(0x6400)  # as float16, `HALF_1024 | n` is 1024 + n, for any n below 1024
BOTH_HALVES = tl.constexpr(0x10001)
SIGN_BITS = tl.constexpr(0x80008000 - (1 << 32))  # of a pair, as an int32
# Where addresses are not contiguous, Triton 3.6 spreads a warp's threads along a load's first axis, and later versions
# along its last. They must lie along a panel's rows, or the loaded numbers pass through shared memory once more.
ROWS_COME_LAST = tl.constexpr(not triton.__version__.startswith("3.6"))


@triton.jit
def permute_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Byte i of the result is the byte of (low, high) that nibble i of the selector names, from 0 to 7."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`a * b + c` on pairs of float16. The compiler's own code would swap the halves back and forth."""
    return tl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.int32, True, 1)


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def as_pair(half: tl.tensor) -> tl.tensor:
    return half.to(tl.uint16, bitcast=True).to(tl.int32) * BOTH_HALVES


@triton.jit
def from_biased(pairs: tl.tensor, FACTOR: tl.constexpr, ADDEND: tl.constexpr) -> tl.tensor:
    """From pairs of 1024 + n to pairs of `(n + ADDEND) * FACTOR`."""
    factor, addend = tl.full((), FACTOR, tl.float16), tl.full((), (ADDEND - 1024) * FACTOR, tl.float16)
    return multiply_add(pairs, as_pair(factor), as_pair(addend))


@triton.jit
def as_halves(pairs: tl.tensor) -> tl.tensor:
    return tl.join(_as_half(pairs), _as_half(pairs >> 16))


@triton.jit
def _numbers(plane: tl.tensor, index: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """[PANEL, len(index), 1] unsigned numbers of WIDTH bits.

    Triton prefetches a load only if each thread gets at least 4 bytes. So in a small tile each number is loaded as the
    whole word that holds it.
    """
    row = tl.arange(0, PANEL)[:, None]
    if WIDTH >= 8 and index.shape[0] * WIDTH >= 64:
        TYPE: tl.constexpr = tl.uint8 if WIDTH == 8 else tl.uint16
        numbers = tl.load(plane.to(tl.pointer_type(TYPE)) + index[None, :] * PANEL + row).to(tl.int32)
    else:
        starts, offsets = plane + index * (PANEL * WIDTH // 32), tl.arange(0, PANEL) * WIDTH // 32
        if ROWS_COME_LAST:
            words = tl.trans(tl.load(starts[:, None] + offsets[None, :]))
        else:
            words = tl.load(starts[None, :] + offsets[:, None])
        numbers = (words >> (row * WIDTH % 32)) & ((1 << WIDTH) - 1)
    return numbers[:, :, None]


@triton.jit
def _code_words(plane: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """[PANEL, STEP / 32, WIDTH] words: the WIDTH-bit pieces of each run of 32 codes."""
    run, row, word = tl.arange(0, STEP // 32), tl.arange(0, PANEL), tl.arange(0, WIDTH)
    place = (run[:, None, None] * PANEL + row[None, :, None]) * WIDTH + word[None, None, :]
    return tl.permute(tl.load(plane + tile * (STEP // 32 * PANEL * WIDTH) + place), (1, 0, 2))


@triton.jit
def _code_pairs(plane: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """[PANEL, STEP / 2] pairs, each with the pieces of two codes."""
    shifts = tl.arange(0, 16 // WIDTH) * WIDTH
    pairs = _code_words(plane, tile, WIDTH, STEP)[:, :, :, None] >> shifts[None, None, None, :]
    return tl.reshape(pairs, (PANEL, STEP // 2)) & (((1 << WIDTH) - 1) * BOTH_HALVES)


@triton.jit
def _table_pairs(plane: tl.tensor, tile: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Pairs of 1024 + a level. The 16 levels are the bytes of four constants, so a look-up reads no memory."""
    words = tl.reshape(_code_words(plane, tile, 4, F.step), (PANEL, F.step // 8))
    codes = words[:, :, None] >> (tl.arange(0, 2) * 16)[None, None, :]  # four in the low half of each
    lower = permute_bytes(F.level_words[0], F.level_words[1], codes & 0x7777)
    upper = permute_bytes(F.level_words[2], F.level_words[3], codes & 0x7777)
    levels = permute_bytes(lower, upper, ((codes >> 1) & 0x4444) | 0x3210)
    two_levels = 0x4140 + 0x0202 * tl.arange(0, 2)
    return permute_bytes(levels[:, :, :, None], HALF_1024 >> 8, two_levels[None, None, None, :])


@triton.jit
def _grid_pairs(planes: tl.tuple, codebook: tl.tensor, tile: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Pairs of signed values. Each code names a row of the codebook, which is too large for the registers."""
    SPAN: tl.constexpr = F.grid_values
    index = tile * (F.step // SPAN) + tl.arange(0, F.step // SPAN)
    codes = _numbers(planes[0], index, 8)
    if F.high > 0:
        codes |= _numbers(planes[1], index, F.high) << 8
    pair = tl.arange(0, SPAN // 2)[None, None, :]
    if ROWS_COME_LAST:
        sizes = tl.permute(tl.load(codebook + tl.permute(codes, (1, 0, 2)) * (SPAN // 2) + pair), (1, 0, 2))
    else:
        sizes = tl.load(codebook + codes * (SPAN // 2) + pair)
    if F.has_signs:
        first_sign = (tl.arange(0, F.step // SPAN) * SPAN % 8)[None, :, None]
        signs = _numbers(planes[2], index * SPAN // 8, 8) >> (first_sign + 2 * pair)
        # The product moves bit 0 to the sign of the low half, and bit 1 to that of the high half.
        sizes ^= signs * ((1 << 15) + (1 << 30)) & SIGN_BITS
    return sizes


@triton.jit
def _value_pairs(planes: tl.tuple, codebook: tl.tensor, tile: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Pairs of float16: the levels, less the zero point."""
    if F.grid_values > 0:
        pairs = _grid_pairs(planes, codebook, tile, F)
    else:
        if F.has_table:
            pairs = _table_pairs(planes[0], tile, F)
        else:
            pairs = _code_pairs(planes[0], tile, F.low, F.step)
            if F.code_shift > 0:
                pairs <<= F.code_shift
            if F.high > 0:
                pairs |= _code_pairs(planes[1], tile, F.high, F.step) << F.low
            # The grid's depth is 1, but the compiler cannot know that. So the number stays in a register, and one
            # instruction can apply both it and the mask.
            pairs |= HALF_1024 * BOTH_HALVES * tl.num_programs(2)
        pairs = from_biased(pairs, 1, -F.zero)
    return pairs


@triton.jit
def _block_scales(plane: tl.tensor, group: tl.tensor, TYPE: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """The d or the dmin of each group's block: as pairs if TYPE is float16, and otherwise as float32."""
    bits = _numbers(plane, group // (F.block // F.group), F.d_bits)
    if F.d_bits == 16:
        scales = bits * BOTH_HALVES if tl.float16 == TYPE else _as_half(bits).to(TYPE)
    elif tl.float16 == TYPE:  # the byte e stands for 2 ** (e - 128)
        scales = as_pair(((bits << 23).to(tl.float32, bitcast=True) * 0.5).to(TYPE))
    else:
        scales = tl.where(bits < 2, (bits + 1) << 21, (bits - 1) << 23).to(TYPE, bitcast=True)
    return scales


@triton.jit
def _times(block_scales: tl.tensor, pairs: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    return multiply_add(block_scales, pairs, 0) if tl.float16 == TYPE else block_scales * _as_half(pairs).to(TYPE)


@triton.jit
def _scales_and_offsets(planes: tl.tuple, tile: tl.tensor, TYPE: tl.constexpr, F: tl.constexpr) -> tl.tuple:
    """Each is [PANEL, groups in a tile, 1], in the form of `_block_scales`."""
    group = tile * (F.step // F.group) + tl.arange(0, F.step // F.group)
    _, _, _, scales, mins, d, dmin = planes
    if F.float_scales:  # `ScaledRows` describes the shift
        bits = _numbers(scales, group, 8) << 7
        scale = bits * BOTH_HALVES if tl.float16 == TYPE else _as_half(bits).to(TYPE)
    else:
        scale = _block_scales(d, group, TYPE, F)
    if F.scale_bits > 0 and not F.float_scales:
        SIGN: tl.constexpr = 128 if F.scale_bits == 8 else 0  # a scale that fills a byte is signed
        stored = _numbers(scales, group, F.scale_bits) * (F.scale_step * BOTH_HALVES)
        factor = from_biased(stored ^ ((HALF_1024 | SIGN) * BOTH_HALVES), F.d_factor, F.scale_base - SIGN)
        scale = _times(scale, factor, TYPE)
    offset = 0
    if F.dmin:
        offset = _block_scales(dmin, group, TYPE, F)
        if F.mins:
            stored = (_numbers(mins, group, F.scale_bits) + HALF_1024) * BOTH_HALVES
            offset = _times(offset, from_biased(stored, -1, 0), TYPE)
    return scale, offset


@triton.jit
def _fp8_pairs(plane: tl.tensor, tile: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Pairs of float16. The shift leaves each sign in bit 14, and adding that bit to itself carries it to bit 15."""
    shifted = _code_pairs(plane, tile, 8, F.step) << 7
    return shifted + (shifted & (0x4000 * BOTH_HALVES))


@triton.jit
def row_scales_of(planes: tl.tuple, panel: tl.tensor) -> tl.tensor:
    """[PANEL, 1] float32. A float16 weight cannot hold a code times its scale, so the scale is applied to the sum."""
    _, _, _, _, _, d, _ = planes
    return tl.load(d + panel * PANEL + tl.arange(0, PANEL)[:, None]).to(tl.float32, bitcast=True)


@triton.jit
def unpack(planes: tl.tuple, codebook: tl.tensor, tile: tl.tensor, TYPE: tl.constexpr, F: tl.constexpr) -> tl.tensor:
    """The [PANEL, F.step] weights of one tile. In float32 they are exact. Some types still need `row_scales_of`."""
    if F.is_fp8:
        weights = as_halves(_fp8_pairs(planes[0], tile, F))
    elif F.low == 0:
        place = tl.arange(0, PANEL)[:, None] * F.step + tl.arange(0, F.step)[None, :]
        weights = tl.load(planes[0] + tile * F.tile_elements + place)
        if weights.dtype == tl.bfloat16:
            weights = weights.to(tl.float32)
    else:
        pairs = tl.reshape(_value_pairs(planes, codebook, tile, F), (PANEL, F.step // F.group, F.group // 2))
        scale, offset = _scales_and_offsets(planes, tile, TYPE, F)
        if tl.float16 == TYPE:
            weights = as_halves(multiply_add(pairs, scale, offset))
        else:
            weights = tl.reshape(as_halves(pairs), (PANEL, F.step // F.group, F.group)).to(TYPE) * scale + offset
    return tl.reshape(weights, (PANEL, F.step)).to(TYPE)

"""Reads quantized weights in the CPU's layout, which `cpu/panels.py` documents.

Stacks have that layout on every card, so an expert moves from RAM to a card by a plain copy. On sm_70 and sm_75, all
quantized weights have it.

In these functions, `block` is the address of a block of a panel, and `lane` is a row of that panel. A quad is four
consecutive weights, as the signed bytes of an int32. A run is 32 weights.
"""

import struct
from dataclasses import dataclass

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from longdraft.gguf_loader.blocks import BLOCK_TYPES, row_scale_bytes
from longdraft.runtime.backends import sizes
from longdraft.runtime.backends.cpu.panels import PanelBlock, panel_bytes
from longdraft.runtime.backends.cuda.layout import InputBlock
from longdraft.runtime.backends.cuda.unpack import permute_bytes

LANES = tl.constexpr(sizes.ROW_ALIGNMENT)
EACH_BYTE = tl.constexpr(0x01010101)
SIGN_OF_EACH_BYTE = tl.constexpr(0x80808080 - (1 << 32))


@dataclass(frozen=True)
class PanelFormat:
    """The constants that tell a kernel how to read one type, in rows of one length."""

    name: str
    columns: int
    panel_bytes: int
    first_block: int  # the byte at which a panel's blocks start, after any row scales
    block: int  # weights in a block
    block_bytes: int  # for all the rows of a panel
    group: int  # weights that share a scale, but at most a run
    low: int  # bits of a code in the first plane
    high: int  # and in the second
    code_shift: int
    zero: int
    level_words: tuple[int, ...]  # a table type's 16 signed levels, as the bytes of four int32
    has_table: bool
    quads_per_code: int  # of a grid type, and otherwise 0
    scale_bits: int
    scale_step: int
    scale_base: int
    float_scales: bool
    d_bytes: int
    d_factor: float
    # Byte offsets within a block. They are 0 for a part that the type lacks.
    high_at: int
    signs_at: int
    scales_at: int
    mins_at: int
    d_at: int
    dmin_at: int
    input: InputBlock

    @classmethod
    def of(cls, type_name: str, columns: int) -> "PanelFormat":
        kind, offsets = BLOCK_TYPES[type_name], PanelBlock.of(type_name)
        low, high = (*kind.planes, 0)[:2]
        levels = [level - kind.zero for level in kind.table]
        return cls(
            type_name,
            columns,
            panel_bytes(type_name, columns),
            first_block=LANES.value * row_scale_bytes(type_name),
            block=kind.values,
            block_bytes=offsets.nbytes,
            group=min(kind.group_values, 32),
            low=low,
            high=high,
            code_shift=kind.code_shift,
            zero=kind.zero,
            level_words=struct.unpack("<4i", struct.pack("16b", *levels)) if levels else (),
            has_table=bool(levels),
            quads_per_code=kind.code_values // 4,
            scale_bits=kind.scale_bits,
            scale_step=kind.scale_step,
            scale_base=kind.scale_base,
            float_scales=kind.float_scales,
            d_bytes=kind.d_bytes,
            d_factor=float(kind.d_factor),
            high_at=offsets.planes[1] if high else 0,
            signs_at=offsets.signs if kind.signs else 0,
            scales_at=offsets.scales if kind.scales else 0,
            mins_at=offsets.mins if kind.mins else 0,
            d_at=offsets.d,
            dmin_at=offsets.dmin if kind.dmin else 0,
            input=InputBlock.of(type_name),
        )


def grid_quads(type_name: str) -> Tensor:
    """The quads that a grid type's codes stand for, before any signs. Other types get one quad."""
    kind = BLOCK_TYPES[type_name]
    values = np.frombuffer(kind.grid if kind.is_grid else bytes(4), np.int8)
    return torch.from_numpy((values - np.int8(kind.zero if kind.is_grid and not kind.signs else 0)).view(np.int32))


@triton.constexpr_function
def _load_instruction(type_name: str) -> str:
    return f"ld.global.{type_name} $0, [$1];"


@triton.jit
def load_int(address: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """TYPE is PTX's name, and the result is an int32.

    With `tl.load`, the time that Triton takes to compile a product would grow with the square of its loads.
    """
    return tl.inline_asm_elementwise(_load_instruction(TYPE), "=r,l", [address], tl.int32, is_pure=True, pack=1)


@triton.jit
def load_two_ints(address: tl.tensor) -> tl.tuple:
    first, second = tl.inline_asm_elementwise(
        "ld.global.v2.b32 {$0, $1}, [$2];", "=r,=r,l", [address], (tl.int32, tl.int32), is_pure=True, pack=1
    )
    return first, second


@triton.jit
def load_float(address: tl.tensor) -> tl.tensor:
    return load_int(address, "b32").to(tl.float32, bitcast=True)


@triton.jit
def _word(plane: tl.tensor, run: tl.tensor, part: tl.tensor, INDEX: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The word that holds a quad's WIDTH-bit pieces. `plane` is the address of the row's word in the first line."""
    own_line = plane + part * WIDTH // 8 * (4 * LANES)
    return load_int(own_line + (run * WIDTH + INDEX * WIDTH // 8) * (4 * LANES), "b32")


@triton.jit
def _pieces(plane: tl.tensor, run: tl.tensor, part: tl.tensor, INDEX: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    pieces = _word(plane, run, part, INDEX, WIDTH)
    if WIDTH < 8:
        pieces = (pieces >> (part * WIDTH % 8 + INDEX * WIDTH % 8)) & (((1 << WIDTH) - 1) * EACH_BYTE)
    return pieces


@triton.jit
def _four_levels(indices: tl.tensor, halves: tl.tensor, F: tl.constexpr) -> tl.tensor:
    lower = permute_bytes(F.level_words[0], F.level_words[1], indices)
    upper = permute_bytes(F.level_words[2], F.level_words[3], indices)
    return permute_bytes(lower, upper, halves)


@triton.jit
def _table_quad(word: tl.tensor, is_odd: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """A word holds two quads with their codes interleaved. All eight are looked up, and both quads share that work."""
    indices, halves = word & 0x77777777, ((word >> 1) & 0x44444444) | 0x32103210
    first, second = _four_levels(indices, halves, F), _four_levels(indices >> 16, halves >> 16, F)
    return permute_bytes(first, second, 0x6420 + 0x1111 * is_odd)


@triton.jit
def _grid_quad(
    block: tl.tensor,
    lane: tl.tensor,
    grid: tl.tensor,
    run: tl.tensor,
    part: tl.tensor,
    INDEX: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    index = part + INDEX
    common, own = (run * 8 + INDEX) // F.quads_per_code, part // F.quads_per_code  # They add up to the code's number.
    code = load_int(block + lane + own * LANES + common * LANES, "u8")
    if F.high > 0:
        line = block + lane + own * F.high // 8 * LANES + (F.high_at + common * F.high // 8 * LANES)
        high = load_int(line, "u8") >> (own * F.high % 8 + common * F.high % 8)
        code |= (high & ((1 << F.high) - 1)) << 8
    if F.quads_per_code == 2:
        first, second = load_two_ints(grid + 2 * code)
        weights = tl.where(index % 2 == 1, second, first)
    else:
        weights = load_int(grid + code, "b32")
    if F.signs_at > 0:
        signs = load_int(block + lane * 4 + (F.signs_at + run * (4 * LANES)), "b32")
        negatives = (signs >> (index % 2 * 4 + index // 2)) & EACH_BYTE  # as `grids.sign_bit` places them
        weights = (weights ^ (negatives * 255)) + negatives  # No weight of a grid is 0, so no byte carries.
    return weights


@triton.jit
def quad(
    block: tl.tensor,
    lane: tl.tensor,
    grid: tl.tensor,
    run: tl.tensor,
    part: tl.tensor,
    INDEX: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """Quad `part + INDEX` of a run, less the zero point.

    `part` may differ between threads, and has no bit in common with INDEX. So each address is a thread's own base plus
    a constant, and quads that lie in one word load it once.
    """
    if F.quads_per_code > 0:
        weights = _grid_quad(block, lane, grid, run, part, INDEX, F)
    elif F.has_table:
        weights = _table_quad(_word(block + lane * 4, run, part, INDEX, 4), (part + INDEX) % 2, F)
    else:
        weights = _pieces(block + lane * 4, run, part, INDEX, F.low) << F.code_shift
        if F.high > 0:
            weights |= _pieces(block + lane * 4 + F.high_at, run, part, INDEX, F.high) << F.low
        if F.zero > 0:  # Moving the zero point to 128 borrows from no neighbour. The top bit then becomes the sign.
            weights = (weights + (128 - F.zero) * EACH_BYTE) ^ SIGN_OF_EACH_BYTE
    return weights


@triton.jit
def _as_float(half_bits: tl.tensor) -> tl.tensor:
    return half_bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def group_scale(block: tl.tensor, lane: tl.tensor, group: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """It is an int32, or a float32 for a type with float scales."""
    if F.scale_bits == 8:
        stored = load_int(block + lane * 2 + (F.scales_at + group // 2 * (2 * LANES) + group % 2), "s8")
    else:
        both = load_int(block + lane + (F.scales_at + group // 2 * LANES), "u8")
        stored = (both >> (group % 2 * 4)) & 15
    if F.float_scales:  # `ScaledRows` describes the shift
        scale = _as_float(stored << 7)
    else:
        scale = stored * F.scale_step + F.scale_base
    return scale


@triton.jit
def min_pair(block: tl.tensor, lane: tl.tensor, pair: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """The mins of two groups, as the lowest two bytes."""
    if F.scale_bits == 8:
        mins = load_int(block + lane * 2 + (F.mins_at + pair * (2 * LANES)), "u16")
    else:
        both = load_int(block + lane + (F.mins_at + pair * LANES), "u8")
        mins = (both | (both << 4)) & 0x0F0F
    return mins


@triton.jit
def block_d(block: tl.tensor, lane: tl.tensor, F: tl.constexpr) -> tl.tensor:
    if F.d_bytes == 2:
        d = _as_float(load_int(block + lane * 2 + F.d_at, "u16")) * F.d_factor
    else:  # the byte e stands for 2 ** (e - 128)
        power = load_int(block + lane + F.d_at, "u8")
        d = tl.where(power < 2, (power + 1) << 21, (power - 1) << 23).to(tl.float32, bitcast=True)
    return d


@triton.jit
def block_dmin(block: tl.tensor, lane: tl.tensor, F: tl.constexpr) -> tl.tensor:
    return _as_float(load_int(block + lane * 2 + F.dmin_at, "u16"))


@triton.jit
def row_scale(panel: tl.tensor, lane: tl.tensor) -> tl.tensor:
    return load_float(panel + lane * 4)


@triton.jit
def dequantize(panel: tl.tensor, lane: tl.tensor, grid: tl.tensor, column: tl.tensor, F: tl.constexpr) -> tl.tensor:
    """Some weights of one row, in float32."""
    block, place = panel + F.first_block + column // F.block * F.block_bytes, column % F.block
    weights = quad(block, lane, grid, place // 32, place % 32 // 4, 0, F)
    group = place // F.group
    if F.float_scales:
        scale = group_scale(block, lane, group, F)
    else:
        scale = block_d(block, lane, F)
        if F.scale_bits > 0:
            scale *= group_scale(block, lane, group, F).to(tl.float32)
    values = (weights >> (column % 4 * 8)).to(tl.int8).to(tl.float32) * scale
    if F.mins_at > 0:
        mins = (min_pair(block, lane, group // 2, F) >> (group % 2 * 8)) & 255
        values -= block_dmin(block, lane, F) * mins.to(tl.float32)
    elif F.dmin_at > 0:
        values += block_dmin(block, lane, F)
    if F.first_block > 0:
        values *= row_scale(panel, lane)
    return values

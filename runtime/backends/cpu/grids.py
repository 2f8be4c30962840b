"""Looks up the codes of the grid types (IQ1, IQ2 and IQ3), each of which stands for 4 or 8 weights.

A whole block's entries are first written to the scratch memory, in lines of 16 rows. An entry is 32 bits, with the
index of a level for each weight. The low 4 bits of its bytes are the first quad's, and the high 4 bits the second's.

A small grid is looked up by permuting vectors, if the instruction set can. Otherwise scalar loads and stores are faster
than vector gathers or inserts.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader.blocks import BlockType
from longdraft.runtime.backends.cpu.builder import I8, I16, I32, I64, LANES, Value, vec
from longdraft.runtime.backends.cpu.kernel import Kernel

_LINE = 4 * LANES
_ENTRIES_AT = 64 << 10  # in the scratch memory, above what a matrix product keeps there
_CODES_AT = _ENTRIES_AT + 64 * _LINE
_AT_ONCE = 2 * LANES  # codes


class _Grid(NamedTuple):
    entries: NDArray[np.uint32]
    levels: tuple[int, ...]  # 16 of them. A weight's sign is the highest bit of its index.


@functools.cache
def _grid(kind: BlockType) -> _Grid:
    levels, indices = np.unique(np.frombuffer(kind.grid, np.uint8), return_inverse=True)
    quads = indices.astype(np.uint8).view(np.uint32).reshape(-1, kind.code_values // 4)
    entries = quads[:, 0] if kind.code_values == 4 else quads[:, 0] | quads[:, 1] << np.uint32(4)
    eight = np.resize(levels, 8).tolist()
    if not kind.signs:
        return _Grid(entries, (*eight, *eight))
    return _Grid(entries, tuple(kind.zero + sign * size for sign in (1, -1) for size in eight))


def look_up_block(k: Kernel, kind: BlockType, planes: list[Value]) -> None:
    """`planes` are the addresses of the codes' low bytes, and of their higher bits if they have any."""
    codes = _whole_codes(k, kind, planes) if len(planes) > 1 else planes[0]
    code_bytes, look_up = len(planes), _permute if len(_grid(kind).entries) <= k.isa.longest_word_table else _copy
    with k.loop(0, kind.values // kind.code_values * LANES, _AT_ONCE) as first:
        look_up(k, kind, codes + first * code_bytes, code_bytes, k.scratch + _ENTRIES_AT + first * 4)


def sign_bit(quad: int) -> int:
    """Of each byte of a line of signs, which serves 8 quads. One shift then places the signs of two quads."""
    return quad % 2 * 4 + quad // 2


def quad(k: Kernel, kind: BlockType, signs: Value, run: Value, index: int) -> Value:
    """Of the block that was last looked up: four levels for each row, from value `32 * run + 4 * index` on."""
    per_code, run, index = kind.code_values // 4, run + index // 8, index % 8
    indices = (k.scratch + _ENTRIES_AT + (run * (8 // per_code) + index // per_code) * _LINE).load(vec(I32))
    if kind.signs:
        line, shift = (signs + run * _LINE).load(vec(I32)), 3 - sign_bit(index - index % per_code)
        indices |= (line << shift if shift >= 0 else line >> -shift) & (0x08080808 if per_code == 1 else 0x88888888)
    if per_code == 2:
        indices = indices >> index % 2 * 4 & 0x0F0F0F0F
    return k.isa.look_up(_grid(kind).levels, indices.view(I8)).view(I32)


def _whole_codes(k: Kernel, kind: BlockType, planes: list[Value]) -> Value:
    """Write the codes as int16, and return their address."""
    codes, width = k.scratch + _CODES_AT, kind.planes[1]
    with k.loop(0, kind.values // kind.code_values, 8 // width) as first:
        high = (planes[1] + first * width // 8 * LANES).load(vec(I8))
        high = high.pick([lane % LANES for lane in range(_AT_ONCE)]).to(I16, unsigned=True)
        for index in range(0, 8 // width, 2):
            low = (planes[0] + (first + index) * LANES).load(vec(I8, _AT_ONCE)).to(I16, unsigned=True)
            moved = high << [8 - (index + lane // LANES) * width for lane in range(_AT_ONCE)]
            (codes + (first + index) * (2 * LANES)).store(low | moved & (2**width - 1) << 8)
    return codes


def _copy(k: Kernel, kind: BlockType, codes: Value, code_bytes: int, target: Value) -> None:
    """Loads are the bottleneck, so one load fetches several codes."""
    grid, in_word = k.table("grid", _grid(kind).entries.tobytes()), 8 // code_bytes
    for first in range(0, _AT_ONCE, in_word):
        word = (codes + first * code_bytes).load(I64)
        for index in range(in_word):
            code = word >> index * 8 * code_bytes & 256**code_bytes - 1
            (target + (first + index) * 4).store((grid + code * 4).load(I32))


def _permute(k: Kernel, kind: BlockType, codes: Value, code_bytes: int, target: Value) -> None:
    """These grids have so few levels that an entry's upper half fits into the unused bits of its lower half."""
    shift, used_bits = (12, 0x0F0F0F0F) if kind.code_values == 4 else (14, 0x33333333)
    entries = _grid(kind).entries
    folded = (entries | entries >> np.uint32(16) << np.uint32(16 - shift)).astype(np.uint16)
    indices = (
        codes.load(vec(I8, _AT_ONCE)).to(I16, unsigned=True) if code_bytes == 1 else codes.load(vec(I16, _AT_ONCE))
    )
    found = k.isa.look_up_words(k.table("grid", folded.tobytes()), len(folded), indices).to(I32, unsigned=True)
    target.store((found | found << shift) & used_bits)

"""Prepares the input of a matrix product: applies the norm or the gate, and rounds to int8 for a quantized weight.

Rows are interleaved in batches of `Isa.tokens`, block by block, in the order that the product reads them.
A card gives the same bits for the experts, so a change of the arithmetic must start in `backends/portable.py`.
"""

from collections.abc import Callable

from longdraft.gguf_loader.blocks import BLOCK_TYPES, BlockType
from longdraft.runtime.backends.cpu.batch import BatchTable
from longdraft.runtime.backends.cpu.builder import F32, I8, I16, I32, LANES, Value, vec
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.layout import StagedBlock
from longdraft.runtime.backends.cpu.maths import gelu, inverse_root, nearest, sigmoid, silu, sum_of_squares
from longdraft.runtime.backends.ops import OAI_SLOPE, Activation
from longdraft.runtime.backends.portable import LARGEST_CODE, SMALLEST_PEAK


def stage(k: Kernel, type_name: str, source: str, activation: Activation | None = None) -> None:
    live = BatchTable(k).live
    per_token, columns = k.words(2)
    staged, x = k.matrix(), k.matrix()
    row = k.tile(live * per_token)
    read = _reader(k, source, activation, x[row], row, columns)
    layout, pass_rows = StagedBlock.of(type_name), k.isa.tokens
    with k.loop(0, columns.ceil_div(layout.values)) as index:
        block = staged[row // pass_rows] + (index * pass_rows + row % pass_rows) * layout.nbytes
        if kind := BLOCK_TYPES.get(type_name):
            _quantize(k, kind, lambda offset: read(index * (4 * layout.values) + offset), block)
        else:
            block.store(read(index * (4 * LANES)))


def _reader(
    k: Kernel, source: str, activation: Activation | None, x: Value, row: Value, columns: Value
) -> Callable[[Value], Value]:
    """Return a function from a byte offset in the row to the 16 source values there."""

    def plain(offset: Value) -> Value:
        return (x + offset).load(vec(F32))

    if source == "SigmoidGated":
        gates = k.matrix()[row]
        return lambda offset: sigmoid(k, (gates + offset).load(vec(F32))) * plain(offset)
    if source in ("Glu", "Shared"):
        gates, limit = k.matrix()[row], k.number()
        share = sigmoid(k, k.matrix()[row].load(F32)) if source == "Shared" else 1.0

        def gated(offset: Value) -> Value:
            gate = (gates + offset).load(vec(F32)).at_most(limit)
            value = plain(offset).at_most(limit).at_least(0.0 - limit)
            if activation == "swiglu_oai":
                return gate * sigmoid(k, gate * OAI_SLOPE) * (value + 1.0) * share
            if activation == "relu":
                return gate.at_least(0.0) * value * share
            return (gelu(k, gate) if activation == "gelu" else silu(k, gate)) * value * share

        return gated
    if source == "Normed":
        (scales,), eps = k.words(1), k.number()
        factor = inverse_root(k, sum_of_squares(k, x, columns) / columns.to(F32) + eps)
        return lambda offset: plain(offset) * factor * (scales + offset).load(vec(F32))
    return plain


def _quantize(k: Kernel, kind: BlockType, read: Callable[[Value], Value], block: Value) -> None:
    layout = StagedBlock.of(kind.name)
    largest = k.variable(vec(I32))  # compared as bits, so that a NaN wins and reaches the logits
    with k.loop(0, 4 * kind.values, 4 * LANES) as offset:
        values = read(offset)
        (k.scratch + offset).store(values)
        largest.value = largest.value.at_least(values.view(I32) & 0x7FFFFFFF)
    peak = largest.value.fold(Value.at_least).view(F32).at_least(SMALLEST_PEAK)
    (block + layout.scale).store(peak / LARGEST_CODE)
    factor = k.constant(F32, LARGEST_CODE) / peak
    with k.loop(0, kind.groups) as group:
        total = k.constant(vec(I32))
        for start in range(0, kind.group_values, LANES):
            column = group * kind.group_values + start
            scaled = (k.scratch + column * 4).load(vec(F32)) * factor
            codes = nearest((scaled > -128.0).choose(scaled, 0.0)).to(I32)  # a NaN has no integer
            (block + column).store(codes.to(I8))
            total += codes
        if k.isa.uses_start_offsets(kind):
            (block + layout.sums + group * 4).store(_start_offsets(total, kind.zero))
        elif kind.scales and not kind.float_scales:
            (block + layout.sums + group * 2).store(total.sum().to(I16))
        else:
            (block + layout.sums + group * 4).store(total.sum() * (-kind.zero or 1))


def _start_offsets(codes: Value, zero: int) -> Value:
    """Return -zero times the sum of inputs 0 and 1 of every quad, and the same for inputs 2 and 3."""
    first, second, third, fourth = codes.split(4)
    quad = first + second + third + fourth
    return ((quad.pick([0, 2]) + quad.pick([1, 3])) * -zero).to(I16)

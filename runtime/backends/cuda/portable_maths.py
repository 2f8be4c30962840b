"""Steps 1, 2 and 5 of `backends/portable.py`: the norm, the quantizing of activations, and the activation."""

import triton
import triton.language as tl

from longdraft.runtime.backends import ops, portable

GELU_LINEAR, GELU_CUBIC, OAI_SLOPE = map(tl.constexpr, (*ops.GELU_TERMS, ops.OAI_SLOPE))
NORM_LANES, ROUNDING_SHIFT = tl.constexpr(portable.NORM_LANES), tl.constexpr(portable.ROUNDING_SHIFT)
LARGEST_CODE, SMALLEST_PEAK = tl.constexpr(portable.LARGEST_CODE), tl.constexpr(portable.SMALLEST_PEAK)
LOWEST_EXP, HIGHEST_EXP = map(tl.constexpr, portable.EXP_RANGE)
LOG2_E, LN2_HIGH, LN2_LOW = map(tl.constexpr, (portable.LOG2_E, portable.LN2_HIGH, portable.LN2_LOW))
EXP_DEGREE = tl.constexpr(len(portable.EXP_TERMS) - 1)


@triton.constexpr_function
def _exp_term(power: int) -> float:
    return portable.EXP_TERMS[power]


@triton.jit
def _divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's own division is approximate."""
    return tl.inline_asm_elementwise("div.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], tl.float32, True, 1)


@triton.jit
def _nearest(x: tl.tensor) -> tl.tensor:
    return x + ROUNDING_SHIFT - ROUNDING_SHIFT


@triton.jit
def at_most(x: tl.tensor, ceiling: tl.tensor) -> tl.tensor:
    """Unlike a minimum, this keeps a NaN."""
    return tl.where(x > ceiling, ceiling, x)


@triton.jit
def at_least(x: tl.tensor, floor: tl.tensor) -> tl.tensor:
    return tl.where(x < floor, floor, x)


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    bounded = at_most(at_least(x, LOWEST_EXP), HIGHEST_EXP)
    power = _nearest(bounded * LOG2_E)
    rest = tl.fma(power, -LN2_LOW, tl.fma(power, -LN2_HIGH, bounded))
    total = tl.full(x.shape, _exp_term(EXP_DEGREE), tl.float32)
    for step in tl.static_range(EXP_DEGREE):
        total = tl.fma(total, rest, _exp_term(EXP_DEGREE - 1 - step))
    scale = ((power + (2.0**23 + 127)).to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)
    return tl.where(x < LOWEST_EXP, 0.0, total * scale)


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return _divide(1.0, _exp(0.0 - x) + 1.0)


@triton.jit
def portable_glu(x: tl.tensor, gate: tl.tensor, limit: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    gate = at_most(gate, limit)
    x = at_least(at_most(x, limit), 0.0 - limit)
    if ACTIVATION == "swiglu_oai":
        result = gate * _sigmoid(gate * OAI_SLOPE) * (x + 1.0)
    elif ACTIVATION == "relu":
        result = at_least(gate, 0.0) * x
    elif ACTIVATION == "gelu":
        result = gate * _sigmoid(gate * (gate * gate * GELU_CUBIC + GELU_LINEAR)) * x
    else:
        result = _divide(gate, _exp(0.0 - gate) + 1.0) * x
    return result


@triton.jit
def _fold(lanes: tl.tensor) -> tl.tensor:
    """Add the upper half to the lower half. A sum of two has no order, so Triton cannot choose another."""
    return tl.sum(tl.reshape(lanes, (2, lanes.shape[0] // 2)), 0)


@triton.jit
def norm_factor(row: tl.tensor, eps: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    squares = tl.zeros((NORM_LANES,), tl.float32)
    for first in tl.range(0, COLUMNS, NORM_LANES, num_stages=1, loop_unroll_factor=16):
        values = tl.load(row + first + tl.arange(0, NORM_LANES))
        squares = tl.fma(values, values, squares)
    total = tl.sum(_fold(_fold(_fold(squares))))
    mean = _divide(total, COLUMNS * 1.0) + eps
    return _divide(1.0, tl.inline_asm_elementwise("sqrt.rn.f32 $0, $1;", "=f,f", [mean], tl.float32, True, 1))


@triton.jit
def store_quantized(
    values: tl.tensor, staged: tl.tensor, row: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Store a row's values from column `first` on, as `layout.InputBlock` describes. Any past COLUMNS are dropped."""
    COUNT: tl.constexpr = values.numel // BLOCK.values
    SUMS: tl.constexpr = BLOCK.values // BLOCK.summed
    blocks = tl.reshape(values, (COUNT, BLOCK.values))
    magnitudes = blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # compared as bits, so that a NaN reaches the logits
    peak = at_least(tl.max(magnitudes, 1).to(tl.float32, bitcast=True), SMALLEST_PEAK)
    scaled = blocks * _divide(LARGEST_CODE, peak)[:, None]
    codes = _nearest(tl.where(scaled > -128.0, scaled, 0.0)).to(tl.int32)  # a NaN has no integer
    sums = tl.sum(tl.reshape(codes, (COUNT, SUMS, BLOCK.summed)), 2).to(tl.int16)

    index = first // BLOCK.values + tl.arange(0, COUNT)
    is_inside = index < COLUMNS // BLOCK.values
    record = staged + (row * (COLUMNS // BLOCK.values) + index) * BLOCK.nbytes
    tl.store(record[:, None] + tl.arange(0, BLOCK.values)[None, :], codes.to(tl.uint8), is_inside[:, None])
    tl.store((record + BLOCK.step).to(tl.pointer_type(tl.float32)), _divide(peak, LARGEST_CODE), is_inside)
    first_sum = (record + BLOCK.sums).to(tl.pointer_type(tl.int16))
    tl.store(first_sum[:, None] + tl.arange(0, SUMS)[None, :], sums, is_inside[:, None])

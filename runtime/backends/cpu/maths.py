"""Elementary functions from plain arithmetic, so that every lane rounds alike and no C library is needed."""

import math
from collections.abc import Sequence

from longdraft.gguf_loader.blocks import FP8
from longdraft.runtime.backends.cpu.builder import F32, F64, I8, I16, I32, LANES, Value, vec
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.ops import GELU_TERMS
from longdraft.runtime.backends.portable import EXP_RANGE, EXP_TERMS, LN2_HIGH, LN2_LOW, LOG2_E, ROUNDING_SHIFT

_FLOAT16_MAX = 65504.0
# A least-squares fit to 2**x between -0.5 and 0.5. Its relative error is about 1e-7.
_EXP2_TERMS = 1, 0.69314686, 0.24022238, 0.055508930, 0.0096716979, 0.0013218672


def nearest(x: Value) -> Value:
    """Round to a whole number, ties to even, by pushing the fraction out of the significand."""
    shift = 1.5 * 2.0**52 if x.element == F64 else ROUNDING_SHIFT
    return x + shift - shift


def _polynomial(k: Kernel, x: Value, coefficients: Sequence[float]) -> Value:
    total = k.constant(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = k.fma(total, x, coefficient)
    return total


def exp(k: Kernel, x: Value) -> Value:
    """Exactly 1 at 0, and exactly 0 below -87."""
    lowest, highest = EXP_RANGE
    bounded = x.at_least(lowest).at_most(highest)
    power = nearest(bounded * LOG2_E)
    rest = k.fma(power, -LN2_LOW, k.fma(power, -LN2_HIGH, bounded))
    scale = ((power + (2.0**23 + 127)).view(I32) << 23).view(F32)
    return (x < lowest).choose(0.0, _polynomial(k, rest, EXP_TERMS) * scale)


def exp2(k: Kernel, x: Value) -> Value:
    """For x up to 0. It is exactly 1 at 0, and exactly 0 from -127 down."""
    bounded, shift = x.at_least(-127.0), 1.5 * 2.0**23 + 127
    shifted = bounded + shift  # Its lowest bits are the exponent field of the nearest power of two.
    return _polynomial(k, bounded - (shifted - shift), _EXP2_TERMS) * (shifted.view(I32) << 23).view(F32)


def log(k: Kernel, x: Value) -> Value:
    """For positive, normal numbers."""
    power = (x.view(I32) - 0x3F3504F3).shift_signed(23)  # leaves a factor between 1/√2 and √2
    factor = (x.view(I32) - (power << 23)).view(F32)
    z = (factor - 1.0) / (factor + 1.0)
    return k.fma(power.to(F32), math.log(2), z * _polynomial(k, z * z, [2 / n for n in (1, 3, 5, 7, 9)]))


def sqrt(k: Kernel, x: Value) -> Value:
    return k.call(f"llvm.sqrt.{f'v{x.lanes}' * bool(x.lanes)}f32", x.type, x)


def sigmoid(k: Kernel, x: Value) -> Value:
    return k.constant(x.type, 1) / (exp(k, 0.0 - x) + 1.0)


def silu(k: Kernel, x: Value) -> Value:
    return x / (exp(k, 0.0 - x) + 1.0)


def gelu(k: Kernel, x: Value) -> Value:
    return x * sigmoid(k, x * (x * x * GELU_TERMS[1] + GELU_TERMS[0]))


def softplus(k: Kernel, x: Value) -> Value:
    small = exp(k, x.at_most(0.0 - x))
    return x.at_least(0.0) + (small < 1e-3).choose(small - small * small * 0.5, log(k, small + 1.0))


def sum_of_squares(k: Kernel, address: Value, count: Value | int) -> Value:
    squares = k.variable(vec(F32))
    with k.loop(0, count * 4, 4 * LANES) as offset:
        values = (address + offset).load(vec(F32))
        squares.value = k.fma(values, values, squares.value)
    return squares.value.sum()


def inverse_root(k: Kernel, x: Value) -> Value:
    return k.constant(F32, 1) / sqrt(k, x)


def lanes_below(k: Kernel, count: Value) -> Value:
    return k.constant(vec(I32), range(LANES)) < count.to(I32)


def cos_and_sin(k: Kernel, turns: Value) -> tuple[Value, Value]:
    """Of a float64 angle in whole turns."""
    angle = (turns - nearest(turns)) * math.tau
    cos, sin = (
        _polynomial(k, angle * angle, [(-1) ** n / math.factorial(2 * n + odd) for n in range(12)]) for odd in (0, 1)
    )
    return cos.to(F32), (sin * angle).to(F32)


def is_finite(x: Value) -> Value:
    return (x.view(I32) & 0x7FFFFFFF) < 0x7F800000


def load_floats(k: Kernel, address: Value, type_name: str, lanes: int = LANES) -> Value:
    """Load consecutive F32, F16, BF16 or FP8 numbers. FP8 numbers still need their row's scale: see `ScaledRows`."""
    if type_name == FP8:
        # Widening copies the sign upwards. The shift puts one copy in bit 15, and the mask clears the one in bit 14.
        return k.isa.from_half(address.load(vec(I8, lanes)).to(I16) << 7 & 0xBF80)
    if type_name == "F32":
        return address.load(vec(F32, lanes))
    bits = address.load(vec(I16, lanes))
    return k.isa.from_half(bits) if type_name == "F16" else (bits.to(I32, unsigned=True) << 16).view(F32)


def as_stored(k: Kernel, x: Value, type_name: str) -> Value:
    """F32 as it is, or F16, which saturates."""
    return k.isa.to_half(x.at_least(-_FLOAT16_MAX).at_most(_FLOAT16_MAX)) if type_name == "F16" else x

"""The arithmetic that gives the same bits on the CPU and on every card. Quantized experts use it on both.

It has only integer sums and IEEE float32 operations, each rounded to nearest. No instruction is approximate, no
subnormal is flushed, and only what is written as `fma` is fused. Both back ends take these steps in this order.

1. Norm. Lane `i % 16` adds the square of value i with `fma`, from first to last. The upper half of the lanes is added
   to the lower half until one is left. A value becomes `x * (1 / sqrt(sum / columns + eps)) * scale`.
2. Quantize each block of the row. A block has as many values as one of the weight's. Its `peak` is its largest
   magnitude, and at least SMALLEST_PEAK. A code is `x * (127 / peak)`, rounded to even. The block's step is
   `peak / 127`.
3. For each block, sum `scale * (level - zero) * code` in int32. `gguf_loader/blocks.py` has those names.
   The block's value is `float(sum) * (d * d_factor)`.
   - A type with a dmin then takes `fma(float(s), dmin, value)`. Here s is minus the sum of `min * code`, or with no
     mins the sum of the codes.
   - A type with float scales instead starts from 0, and takes `fma(float(sum), scale, value)` for each group in turn.
4. Start from 0, and take `fma(value, step, total)` for each block, from first to last. Multiply by the row's scale if
   the type has one, and then add the bias.
5. Clip the gate and up products, and apply the activation, as `ops.Glu` describes. A sigmoid is `1 / (exp(-x) + 1)`,
   and a SiLU is `x / (exp(-x) + 1)`. Steps 2 to 4 then give the down product.
   - `exp` rounds `x * LOG2_E` to a whole n. It takes `n * LN2_HIGH` and then `n * LN2_LOW` off x with `fma`. It
     evaluates EXP_TERMS there by Horner's rule with `fma`, and multiplies by `2 ** n`.
6. Start from the output or from 0, and take `fma(product, weight, total)` for each expert, in rank order.
"""

import math
from collections.abc import Iterable

from longdraft.gguf_loader.blocks import BLOCK_TYPES

NORM_LANES = 16
LARGEST_CODE = 127.0
SMALLEST_PEAK = 1e-30
ROUNDING_SHIFT = 1.5 * 2.0**23  # Adding it pushes the fraction out of a float32.

EXP_RANGE = -87.0, 88.0  # `exp` is exactly 0 below it, and constant above it
LOG2_E = 1 / math.log(2)
LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
EXP_TERMS = tuple(1 / math.factorial(n) for n in range(8))


def are_portable(weight_types: Iterable[str]) -> bool:
    """F32, F16, BF16 and FP8 weights are multiplied as floats, which each kind of device adds up in its own order."""
    return all(name in BLOCK_TYPES for name in weight_types)

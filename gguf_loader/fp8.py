"""The numbers of F8_E4M3, a GGUF type that the gguf package does not know.

A code is one byte: a sign, 4 exponent bits with a bias of 7, and 3 mantissa bits. The largest value is 448.
There is no infinity, and the codes 0x7F and 0xFF are NaN.
"""

import numpy as np
from numpy.typing import NDArray

# With its sign in bit 15 and its other bits in bits 13 to 7, a code is a float16 of its value divided by this.
HALF_FACTOR = 256

_SIZES = (np.arange(0x7F, dtype=np.uint16) << 7).view(np.float16).astype(np.float32) * HALF_FACTOR
_VALUES = np.concatenate([_SIZES, [np.nan], -_SIZES, [np.nan]], dtype=np.float32)


def decode(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    return _VALUES[codes]


def encode(values: NDArray[np.floating]) -> NDArray[np.uint8]:
    """The nearest codes of finite values. Ties go towards zero, and sizes over 448 saturate."""
    midpoints = (_SIZES[:-1] + _SIZES[1:]) / 2
    return (np.searchsorted(midpoints, abs(values)) + 0x80 * np.signbit(values)).astype(np.uint8)


def rows_with_nan(codes: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """0xFF is the largest unsigned byte, and 0x7F is the largest signed one."""
    return np.logical_or(codes.max(1) == 0xFF, codes.view(np.int8).max(1) == 0x7F)

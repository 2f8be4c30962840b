"""The types that keys and values can be cached in, as data. Each back end derives its kernels from these fields.

A quantized type stores a code for each feature, and a float16 step for each block of features. A code stands for
`level * step`, plus the block's minimum if the type has one.

Before that, each head is mixed by an orthonormal Hadamard matrix, which spreads a few large features over all of them.
Queries are mixed like keys, which leaves their products as they were. Attention's output is unmixed.
"""

from dataclasses import dataclass, replace
from typing import Literal

from longdraft.gguf_loader.blocks import BLOCK_TYPES
from longdraft.runtime.backends.sizes import ROW_ALIGNMENT, round_up

CACHE_BLOCK = 32
FIRST_EXACT = 16  # tokens at the start of a sequence, which draw much attention in most models
MAX_TAIL = 4096
FP8_LARGEST = 448.0
SIGN_FACTOR, SIGN_BIT = 7919, 1 << 10  # a type with signs negates feature i if `i * i * SIGN_FACTOR` has this bit

# How a block's step is chosen.
#   float  There is none: each number is rounded alone.
#   peak   The value of greatest size gets the lowest level.
#   range  The levels run from the least value to the greatest.
#   norm   The block is a whole head. Codes are chosen as if its features were normal, and the step then keeps its norm.
Rule = Literal["float", "peak", "range", "norm"]


@dataclass(frozen=True)
class CacheType:
    name: str
    bits: int
    rule: Rule = "float"
    table: tuple[int, ...] = ()  # the rising levels, as int8, if they are not evenly spaced
    table_deviation: float = 0  # for the norm rule: the standard deviation of the normal that the table is made for
    # A query reads the last so many tokens, and the first FIRST_EXACT, from copies in float16. 0 is no copies at all.
    tail: int = 0

    def __str__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return self.rule != "float"

    @property
    def is_coarser_than_f16(self) -> bool:
        return self.name not in ("f32", "f16")

    @property
    def has_signs(self) -> bool:
        """Whether some features are negated before they are mixed, so that a constant head does not become a spike."""
        return self.rule == "norm"

    @property
    def levels(self) -> tuple[int, ...]:
        lowest = 0 if self.rule == "range" else -(2 ** (self.bits - 1))
        return self.table or tuple(range(lowest, lowest + 2**self.bits))

    @property
    def thresholds(self) -> tuple[float, ...]:
        """A number's code is how many of these it exceeds."""
        return tuple((low + high) / 2 for low, high in zip(self.levels, self.levels[1:], strict=False))

    @property
    def numbers_per_block(self) -> int:
        """The step, and the minimum."""
        return {"float": 0, "range": 2}.get(self.rule, 1)

    def block(self, head_size: int) -> int:
        return head_size if self.rule == "norm" else CACHE_BLOCK

    def mixed_features(self, head_size: int) -> int:
        """The size of the Hadamard matrix: the largest power of two that divides the head."""
        return head_size & -head_size if self.quantized else 1

    def signs(self, head_size: int) -> list[float]:
        return [-1.0 if self.has_signs and i * i * SIGN_FACTOR & SIGN_BIT else 1.0 for i in range(head_size)]

    def head_bytes(self, head_size: int) -> int:
        return head_size * self.bits // 8 + head_size // self.block(head_size) * 2 * self.numbers_per_block


CacheTypes = tuple[CacheType, CacheType]  # of the keys, and of the values


def _lloyd_max(name: str, bits: int, sizes: tuple[float, ...]) -> CacheType:
    """`sizes` are the positive levels that give a standard normal the least squared error."""
    scale = 127 / sizes[-1]
    upper = [round(size * scale) for size in sizes]
    return CacheType(name, bits, "norm", (*(-level for level in reversed(upper)), *upper), scale, tail=128)


_TYPES = (
    CacheType("f32", 32),
    CacheType("f16", 16),
    CacheType("bf16", 16),
    CacheType("f8_e4m3", 8),
    CacheType("q8_0", 8, "peak"),
    CacheType("q5_1", 5, "range"),
    CacheType("q5_0", 5, "peak"),
    CacheType("q4_1", 4, "range"),
    CacheType("q4_0", 4, "peak"),
    CacheType("iq4_nl", 4, "peak", tuple(level - BLOCK_TYPES["IQ4_NL"].zero for level in BLOCK_TYPES["IQ4_NL"].table)),
    _lloyd_max("turbo4", 4, (0.1284, 0.3881, 0.6568, 0.9424, 1.2562, 1.6181, 2.0690, 2.7326)),
    _lloyd_max("turbo3", 3, (0.2451, 0.7560, 1.3439, 2.1519)),
)
CACHE_TYPES = {kind.name: kind for kind in _TYPES}


def tail_of(types: CacheTypes) -> int:
    """Keys and values have their exact copies together."""
    return max(kind.tail for kind in types)


def with_tail(types: CacheTypes, tail: int) -> CacheTypes:
    return replace(types[0], tail=tail), replace(types[1], tail=tail)


def q8_row_bytes(size: int) -> int:
    """Of a `q8_0` latent: its int8 codes, then its float16 steps, and then padding. It is not mixed."""
    return round_up(CACHE_TYPES["q8_0"].head_bytes(size), ROW_ALIGNMENT)


def q8_row_size(nbytes: int) -> int:
    """The inverse of `q8_row_bytes`."""
    return nbytes // CACHE_TYPES["q8_0"].head_bytes(CACHE_BLOCK) * CACHE_BLOCK

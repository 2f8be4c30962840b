"""The types that keys and values can be cached in.

A quantized type stores blocks of 32 features as signed codes and a float16 step. The step is the block's value of
greatest size, divided by the lowest code. Before that, each head is mixed by an orthonormal Hadamard matrix, which
spreads a few large features over all of them. Queries are mixed like keys, which leaves their products as they were,
and the output is mixed like values, since the matrix is its own inverse.
"""

from dataclasses import dataclass

CACHE_BLOCK = 32


@dataclass(frozen=True)
class CacheType:
    name: str
    bits: int

    def __str__(self) -> str:
        return self.name

    @property
    def quantized(self) -> bool:
        return self.bits < 16

    def mixed_features(self, head_size: int) -> int:
        """The size of the Hadamard matrix: the largest power of two that divides the head."""
        return head_size & -head_size if self.quantized else 1

    def head_bytes(self, head_size: int) -> int:
        return head_size * self.bits // 8 + self.quantized * head_size // CACHE_BLOCK * 2


CACHE_TYPES = {name: CacheType(name, bits) for name, bits in (("f32", 32), ("f16", 16), ("q8_0", 8), ("q4_0", 4))}

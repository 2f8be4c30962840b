"""What all cache types share. A store is [page, head, ...], so a page is one stretch of memory."""

from dataclasses import dataclass

from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.cpu.builder import Value
from longdraft.runtime.backends.cpu.cache_codes import as_float_type, quantize
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.layout import slot_bytes
from longdraft.runtime.backends.sizes import MAX_HEAD_SIZE, PAGE

# Where `write` works in the scratch memory.
_HEAD_AT, _CODES_AT, _NUMBERS_AT = (part * 4 * MAX_HEAD_SIZE for part in range(3))


@dataclass(frozen=True)
class Store:
    k: Kernel
    start: Value
    heads: Value
    head_size: int
    type: CacheType

    @property
    def code_bytes(self) -> int:
        return self.head_size * self.type.bits // 8

    @property
    def slot_bytes(self) -> int:
        return slot_bytes(self.type, self.head_size)

    def page(self, number: Value, head: Value) -> Value:
        """The address of one head's part of a page."""
        return self.start + (number * self.heads + head) * (PAGE * self.slot_bytes)

    def slot(self, page: Value, position: Value) -> Value:
        """The address of a position within the page. For keys it must start a slab."""
        return page + position * self.slot_bytes

    def _number_index(self, feature: Value) -> Value:
        """Of the step of the feature's block."""
        return feature // self.type.block(self.head_size) * self.type.numbers_per_block

    def encoded(self, head: Value) -> tuple[Value, Value]:
        """Return where the codes are in the scratch memory, and where the blocks' numbers are."""
        k = self.k
        codes, numbers = k.scratch + _CODES_AT, k.scratch + _NUMBERS_AT
        if self.type.quantized:
            (k.scratch + _HEAD_AT).store(head)
            quantize(k, k.scratch + _HEAD_AT, self.head_size, self.type, codes, numbers)
        else:
            codes.store(as_float_type(k, head, self.type))
        return codes, numbers

    @property
    def _number_count(self) -> int:
        return self.head_size // self.type.block(self.head_size) * self.type.numbers_per_block

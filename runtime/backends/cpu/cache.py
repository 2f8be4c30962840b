"""How kernels reach one layer's KV cache, and its exact copies."""

from collections.abc import Callable
from dataclasses import dataclass

from longdraft.runtime.backends.cache_types import FIRST_EXACT, CacheType
from longdraft.runtime.backends.cpu.batch import PageTable, Rings, Span
from longdraft.runtime.backends.cpu.builder import Value
from longdraft.runtime.backends.cpu.float_cache import FloatKeys, FloatValues
from longdraft.runtime.backends.cpu.integer_cache import IntegerKeys, IntegerValues
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.layout import INTEGER_CACHE_TYPES
from longdraft.runtime.backends.cpu.maths import as_stored


@dataclass(frozen=True)
class ExactHead:
    """The addresses of one head's float16 copies, by their position within a part."""

    key: Callable[[Value], Value]
    value: Callable[[Value], Value]


class ExactRows:
    """The kernel's next arguments: the fields of `ExactTokens`."""

    def __init__(self, k: Kernel, heads: Value, head_size: int) -> None:
        self._k, self._heads, self._head_bytes = k, heads, 2 * head_size
        (self.tail,) = k.words(1)
        self._first, self._ring, self._fresh = Rings(k), Rings(k), k.matrix()

    def write(self, row: Value, slot: Value, position: Value, head: Value, key: Value, value: Value) -> None:
        for offset, x in zip(self.offsets(head), (key, value), strict=True):
            halves = as_stored(self._k, x, "F16")
            (self._fresh[row] + offset).store(halves)
            with self._k.when(position < FIRST_EXACT):
                (self._first.row(slot, position) + offset).store(halves)

    def offsets(self, head: Value) -> tuple[Value, Value]:
        """Of a head's key and of its value, within a row."""
        return head * self._head_bytes, (self._heads + head) * self._head_bytes

    def of(self, span: Span, part: Value, head: Value) -> ExactHead:
        key_at, value_at = self.offsets(head)
        return ExactHead(
            key=lambda position: self._row(span, part + position) + key_at,
            value=lambda position: self._row(span, part + position) + value_at,
        )

    def _row(self, span: Span, position: Value) -> Value:
        """The address of a position's copy. For a position that has none, it is another's."""
        position = position.at_most(span.end - 1)
        later = self._ring.recalled(position, span, self._fresh)
        return (position < FIRST_EXACT).choose(self._first.row(span.slot, position), later)


class Cache:
    """The kernel's next arguments: the page table, and one layer's cache."""

    def __init__(self, k: Kernel, head_size: int, key_type: CacheType, value_type: CacheType, has_exact: bool) -> None:
        self.head_size, self.pages = head_size, PageTable(k)
        self.heads, keys, values = k.words(3)
        key_store = IntegerKeys if key_type.name in INTEGER_CACHE_TYPES else FloatKeys
        value_store = IntegerValues if value_type.name in INTEGER_CACHE_TYPES else FloatValues
        self.keys = key_store(k, keys, self.heads, head_size, key_type)
        self.values = value_store(k, values, self.heads, head_size, value_type)
        self.exact = ExactRows(k, self.heads, head_size) if has_exact else None

"""Asks for a product's weights and inputs a little at a time, so that memory works while the core multiplies."""

from longdraft.runtime.backends.cpu.builder import Value, Variable
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.sizes import ceil_div

_CACHE_LINE = 64


class WeightPrefetcher:
    """Runs ahead of the reading of a panel. With several passes over the panel, it goes that many times slower."""

    def __init__(self, k: Kernel, start: Value, passes: Value) -> None:
        self._k, self._address, self._pace = k, Variable(start), k.constant(start.type, 1024) // passes

    def keep_up(self, bytes_read: int) -> None:
        """Prefetch at least this pass's share of `bytes_read`, with no loop."""
        self._k.prefetch(self._address.value, bytes_read, self._k.isa.weight_prefetch.cache_level)
        self._address.value += self._pace * bytes_read >> 10

    def keep_up_exactly(self, bytes_read: Value) -> None:
        """Prefetch this pass's share of `bytes_read`, with one request for each cache line."""
        start = self._address.value
        self._address.value += self._pace * bytes_read >> 10
        with self._k.loop(start, self._address.value, _CACHE_LINE) as line:
            self._k.prefetch(line, _CACHE_LINE, self._k.isa.weight_prefetch.cache_level)


def prefetch_inputs(k: Kernel, starts: list[Value], block_bytes: int, block: Value, part: Value, parts: int) -> None:
    """For each token, prefetch the cache line at which one of the equal parts of a staged block starts."""
    offset = block * (k.isa.tokens * block_bytes) + part * ceil_div(block_bytes, parts)
    for start in starts:
        k.prefetch(start + offset, _CACHE_LINE)

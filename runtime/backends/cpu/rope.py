"""RoPE, and the writing of keys and values."""

import math

from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.cpu.batch import BatchTable
from longdraft.runtime.backends.cpu.builder import F32, F64, LANES, Value, Variable, vec
from longdraft.runtime.backends.cpu.cache import Cache
from longdraft.runtime.backends.cpu.cache_codes import mixed
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import cos_and_sin, inverse_root, is_finite
from longdraft.runtime.backends.sizes import PAGE


def rotation(k: Kernel) -> None:
    batch = BatchTable(k)
    frequencies, features, block, offset = k.words(4)
    magnitude = k.number()
    outputs = k.matrix(), k.matrix()
    row = k.tile(batch.live)
    position = batch.row(row).position // block * block + offset
    with k.loop(0, features, LANES) as feature:
        rate = (frequencies + feature * 8).load(vec(F64))
        scale = rate.equals(0.0).choose(1.0, magnitude)
        for out, values in zip(outputs, cos_and_sin(k, rate * position.to(F64)), strict=True):
            (out[row] + feature * 4).store(values * scale)


def rope_and_store(k: Kernel, head_size: int, key_type: CacheType, value_type: CacheType, has_exact: bool) -> None:
    """Turn the queries in place and scale them. Turn the keys, and put them in the cache with the values."""
    batch = BatchTable(k)
    cache = Cache(k, head_size, key_type, value_type, has_exact)
    (sharing,) = k.words(1)
    q, keys, values, cos, sin = (k.matrix() for _ in range(5))
    q_norm, k_norm = ((k.words(1)[0], k.number()) for _ in range(2))
    # Tiles are heads, because the keys of neighbouring rows share cache lines. A short step is one tile.
    heads_per_tile = (batch.live > 2).choose(1, cache.heads)
    start = k.tile(cache.heads // heads_per_tile)
    one_head, whole = vec(F32, head_size), 1 << (head_size - 1).bit_length()

    def apply_rope(head: Value, norm: tuple[Value, Value], row: Value) -> Value:
        (scales, eps), normed = norm, Variable(head.load(one_head))
        with k.when(scales > 0):
            squares = (normed.value * normed.value).pick([min(i, head_size) for i in range(whole)])
            normed.value = normed.value * inverse_root(k, squares.sum() / head_size + eps) * scales.load(one_head)
        x = normed.value
        return k.fma(x, cos[row].load(one_head), x.pick([i ^ 1 for i in range(head_size)]) * sin[row].load(one_head))

    with k.loop(start, start + heads_per_tile) as head, k.loop(0, batch.live) as row:
        with k.loop(head * sharing, (head + 1) * sharing) as query_head:
            address = q[row] + query_head * (4 * head_size)
            address.store(mixed(apply_rope(address, q_norm, row), key_type) * (1 / math.sqrt(head_size)))
        key, value = keys[row] + head * (4 * head_size), (values[row] + head * (4 * head_size)).load(one_head)
        slot, position = batch.row(row).slot, batch.row(row).position
        page = cache.pages.page(slot, position)
        # Earlier rows multiply this value by zero, so it must be finite. Its key carries any fault to later rows.
        # A value whose norm would overflow counts as a fault too.
        key = mixed(apply_rope(key, k_norm, row) + value * value * float(head_size) * 0.0, key_type)
        value = mixed(is_finite(value).choose(value, 0.0), value_type)
        cache.keys.write(cache.keys.page(page, head), position % PAGE, key)
        cache.values.write(cache.values.page(page, head), position % PAGE, value)
        if cache.exact:
            cache.exact.write(row, slot, position, head, key, value)

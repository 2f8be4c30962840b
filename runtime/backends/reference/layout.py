"""The sizes of what the reference back end keeps, for the memory plan. All of it is float32."""

from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.scratch import OpSizes, Scratch
from longdraft.runtime.backends.sizes import BatchShape


def scratch(op: OpSizes, shape: BatchShape, capacity: int, key_bits: int) -> list[Scratch]:
    return []


def weight_bytes(weight_type: str, count: int, rows: int, columns: int) -> int:
    return 4 * count * rows * columns


def slot_bytes(kind: CacheType, head_size: int) -> int:
    return 4 * head_size

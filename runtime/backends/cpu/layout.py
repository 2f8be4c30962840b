"""The sizes of what the CPU back end allocates. The ops and the memory plan both take them from here."""

from dataclasses import dataclass

from longdraft.gguf_loader.blocks import BLOCK_TYPES, BlockType, packed_row_bytes
from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.scratch import (
    AttentionSizes,
    DeltaRuleSizes,
    ExpertSizes,
    IndexerSizes,
    LinearSizes,
    OpSizes,
    SamplerSizes,
    Scratch,
    SharedAttentionSizes,
    convolved,
    entry_scores,
)
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS, BatchShape, ceil_div, round_up
from longdraft.runtime.backends.sizes import ROW_ALIGNMENT as LANES

ROWS_PER_TILE = 128  # of a product. Their staged values stay in the L2 cache while a tile's panels go by.
_LARGEST_BATCH = 8  # of the rows that an instruction set multiplies in one pass
INTEGER_CACHE_TYPES = "f16", "q8_0"  # which attention multiplies as int16
ATTENTION_SEGMENT = 1024  # keys that one thread attends to, if a step is split. A change of it changes the bits.
_MOST_SPLIT_BYTES = 32 << 20
_SAMPLER_WORDS = 4  # 32-bit words per token: its penalized logit, its weight, and two for its rank key


def quads_in_16_bits(largest_weight: int) -> int:
    """How many quads AVX2 can multiply by int8 inputs before an int16 sum could overflow.

    A quad is four consecutive weights. Its first two products go to one int16 sum, and its last two to another.
    """
    return 32767 // (2 * 127 * largest_weight)


def gains_from_start_offsets(kind: BlockType) -> bool:
    """Whether a whole group fits in int16 sums, but only once the zero point is subtracted.

    Each sum then starts at an offset: minus the zero point, times the sum of its inputs. The sum may wrap around on the
    way, since its final value fits. This holds for Q5_0, Q6_K, MXFP4 and IQ3_S.
    """
    largest_centered = max(kind.zero, kind.highest_level - kind.zero)
    return quads_in_16_bits(2**kind.bits - 1) < kind.group_values // 4 <= quads_in_16_bits(largest_centered)


@dataclass(frozen=True)
class StagedBlock:
    """Byte offsets within one row's block of a product's input. The values come first."""

    values: int
    scale: int  # float32
    # An int16 for each group; with no groups, one int32, times minus the zero point if there is one.
    # With float scales, each group has such an int32.
    # With start offsets, each group has two int16 instead. Every instruction set leaves room for them.
    sums: int
    nbytes: int

    @classmethod
    def of(cls, type_name: str) -> "StagedBlock":
        kind = BLOCK_TYPES.get(type_name)
        if kind is None:
            return cls(LANES, 0, 0, 4 * LANES)
        sum_bytes = 4 * kind.groups if kind.float_scales or gains_from_start_offsets(kind) else max(4, 2 * kind.groups)
        return cls(kind.values, kind.values, kind.values + 4, kind.values + 4 + sum_bytes)


def staged(rows: int, columns: int, weight_type: str) -> Scratch:
    block = StagedBlock.of(weight_type)
    shape = round_up(rows, _LARGEST_BATCH), ceil_div(columns, block.values) * block.nbytes
    return Scratch(f"staged for {weight_type}", shape, "uint8")


def sorted_pairs(width: int, count: int, used: int) -> list[Scratch]:
    pairs = width * used
    return [
        Scratch("groups", (4 + 3 * (count + pairs // ROWS_PER_TILE),), "int64"),
        Scratch("order", (pairs,), "int64"),
    ]


def expert_products(width: int, used: int, hidden: int, model_width: int) -> list[Scratch]:
    sizes = {"gate": hidden, "up": hidden, "down": model_width}
    return [Scratch.rows(name, width * used, columns) for name, columns in sizes.items()]


def softmax_state_bytes(value_size: int) -> int:
    """One vector holds the highest score and the sum of the weights. The output follows."""
    return 4 * (LANES + round_up(value_size, LANES))


def attention_splits(heads: int, value_size: int, capacity: int) -> Scratch:
    """It has room for one sequence's draft. A step that needs more has enough queries for all threads."""
    states = MAX_SPAN_ROWS * heads * (capacity // ATTENTION_SEGMENT + 1) if capacity > ATTENTION_SEGMENT else 0
    nbytes = min(4 * LANES + states * softmax_state_bytes(value_size), _MOST_SPLIT_BYTES)
    return Scratch("attention splits", (nbytes,), "uint8")


def sampler(width: int, vocabulary: int) -> Scratch:
    return Scratch("sample", (width, _SAMPLER_WORDS * (vocabulary + 2 * LANES)), "int32")


def scratch(op: OpSizes, shape: BatchShape, capacity: int, key_bits: int) -> list[Scratch]:
    """All that one op asks for in one captured step. A sequence has up to `capacity` positions."""
    width = shape.width
    match op:
        case LinearSizes():
            pairs = sorted_pairs(width, op.groups, op.groups) if op.groups > 1 else []
            return [staged(width * op.groups, op.columns, op.weight_type), *pairs]
        case ExpertSizes():
            return [
                staged(width, op.width, op.gate_type),
                staged(width, op.width, op.up_type),
                staged(width * op.used, op.hidden, op.down_type),
                *sorted_pairs(width, op.count, op.used),
                *expert_products(width, op.used, op.hidden, op.width),
            ]
        case AttentionSizes() | SharedAttentionSizes():
            return [attention_splits(op.heads, op.head_size, capacity)]
        case IndexerSizes():
            return [entry_scores(width, capacity, op.ratio)]
        case DeltaRuleSizes():
            return [convolved(shape, op.columns)]
        case SamplerSizes():
            return [sampler(width, op.vocabulary)]
    return []


def weight_bytes(weight_type: str, count: int, rows: int, columns: int) -> int:
    return count * round_up(rows, LANES) * packed_row_bytes(weight_type, columns)


def slot_bytes(kind: CacheType, head_size: int) -> int:
    """Of one head's key or value at one position."""
    step_bytes = 4 if kind.name == "f16" else 0  # see `integer_cache.py`
    return kind.head_bytes(round_up(head_size, LANES)) + step_bytes

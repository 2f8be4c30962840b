"""The sizes of what the CUDA back end allocates. The ops and the memory plan both take them from here."""

from dataclasses import dataclass
from typing import Literal

from longdraft.gguf_loader.blocks import BLOCK_TYPES, packed_row_bytes
from longdraft.runtime.backends.cache_types import CacheType
from longdraft.runtime.backends.cuda.tiles import (
    LOGIT_CHUNK,
    LOGIT_GROUP,
    MAX_PREFILL_BATCHES,
    MAX_WEIGHTS_PER_LAUNCH,
    PANEL,
    PROGRAMS,
    SHARED_SPLITS,
    TOKENS,
    WIDEST_STEP,
    attention_splits,
    expert_segment_columns,
)
from longdraft.runtime.backends.scratch import (
    AttentionSizes,
    CachedExpertSizes,
    DeltaRuleSizes,
    ExpertSizes,
    IndexerSizes,
    LinearSizes,
    OpSizes,
    SamplerSizes,
    Scratch,
    SharedAttentionSizes,
    TransferSizes,
    convolved,
    entry_scores,
)
from longdraft.runtime.backends.sizes import MAX_USED_EXPERTS, ROW_ALIGNMENT, BatchShape, ceil_div, round_up

RING_PIECES = 8  # on a card that streams experts
PINNED_PIECES = 3  # in RAM, for experts on their way to a card
_PIECE_BYTES = 32 << 20
_FEWEST_PROGRAM_ROWS = 32  # of a weight, in a program of any product

StackName = Literal["gate", "up", "down"]


@dataclass(frozen=True)
class InputBlock:
    """One block of a row of int8 activations. Its codes come first, and the other fields are byte offsets."""

    values: int
    summed: int  # codes in each sum
    step: int  # float32
    sums: int  # int16, which a type with a dmin needs
    nbytes: int

    @classmethod
    def of(cls, type_name: str) -> "InputBlock":
        kind = BLOCK_TYPES[type_name]
        values, summed = kind.values, kind.group_values if kind.mins else 32
        return cls(values, summed, values, values + 4, round_up(values + 4 + 2 * values // summed, 16))


def split_k(width: int) -> list[Scratch]:
    """Each program's partial sums in a decoding step's product, and a counter for each panel."""
    programs = MAX_WEIGHTS_PER_LAUNCH * PROGRAMS
    return [
        Scratch("partial sums", (programs, round_up(width, TOKENS) * PANEL)),
        Scratch("arrivals", (programs,), "int32"),
    ]


def staged(purpose: str, width: int, per_token: int, columns: int, weight_type: str) -> list[Scratch]:
    """A product's input, and its row scales. Prefill reads whole batches of tokens, so those are padded."""
    tokens = width if width == TOKENS else round_up(width, MAX_PREFILL_BATCHES * TOKENS)
    dtype = "float32" if weight_type == "F32" else "float16"
    numbers = Scratch(purpose, (tokens * per_token, round_up(columns, 32)), dtype)
    return [numbers, Scratch(f"{purpose} scales", (width * per_token,))]


def quantized(purpose: str, rows: int, columns: int, weight_type: str) -> Scratch:
    """The int8 input of a product with quantized weights."""
    block = InputBlock.of(weight_type)
    name = f"{purpose} in blocks of {block.values}, summed by {block.summed}"
    return Scratch(name, (rows, columns // block.values * block.nbytes), "uint8")


def _stack_shape(name: StackName, op: ExpertSizes) -> tuple[int, int]:
    return (op.width, op.hidden) if name == "down" else (op.hidden, op.width)


def segment_length(name: StackName, op: ExpertSizes) -> int:
    """Only float stacks are split into segments. Gate and up always have the same ones."""
    rows, columns = _stack_shape(name, op)
    types = [op.down_type] if name == "down" else [op.gate_type, op.up_type]
    if any(each in BLOCK_TYPES for each in types):
        return round_up(columns, WIDEST_STEP)
    return expert_segment_columns(rows, columns, op.used)


def expert_products(name: StackName, width: int, op: ExpertSizes) -> Scratch:
    """A decoding step stores each segment's result. Prefill adds them up first."""
    rows, columns = _stack_shape(name, op)
    segments = ceil_div(columns, segment_length(name, op)) if width <= TOKENS else 1
    return Scratch.rows(name, width * op.used * segments, rows)


def expert_arrivals(rows: int) -> Scratch:
    """A counter for each pair, or for each panel."""
    return Scratch("expert arrivals", (max(ceil_div(rows, _FEWEST_PROGRAM_ROWS), TOKENS * MAX_USED_EXPERTS),), "int32")


def sorted_pairs(width: int, count: int, used: int) -> list[Scratch]:
    return [Scratch("groups", (count, 2), "int32"), Scratch("order", (width * used,), "int32")]


def queries(width: int, heads: int, head_size: int, key_bits: int) -> Scratch:
    return Scratch("queries", (width, heads, head_size), "float32" if key_bits == 32 else "float16")


def attention_partials(batch: BatchShape, heads: int, head_size: int, splits: int) -> list[Scratch]:
    """The fields of `softmax.Partials`. In prefill, the splits are folded before they are stored."""
    shape = batch.width * heads, splits if batch.is_decode else 1
    counts = Scratch("split counts", shape[:1], "int32")
    return [Scratch("outputs", (*shape, head_size)), Scratch("softmaxes", (*shape, 2)), counts]


def sampler(width: int, vocabulary: int) -> list[Scratch]:
    """The fields of `sample.SamplerScratch`."""
    by_token = width, round_up(vocabulary, LOGIT_CHUNK)
    by_group = width, by_token[1] // LOGIT_GROUP
    return [
        Scratch("adjusted logits", by_token),
        Scratch("token counts", by_token, "int32"),
        Scratch("rank keys", by_token, "int64"),
        Scratch("group peaks", by_group),
        Scratch("group masses", by_group),
        Scratch("listed groups", by_group, "int32"),
    ]


def packet(width: int, words: int) -> Scratch:
    """What goes to experts on the CPU: the batch table's header, and then the rows."""
    return Scratch("packet", (1 + width, words), "int32")


def missed_products(width: int, used: int, model_width: int) -> Scratch:
    """The products of experts that the CPU has computed, as a mailbox's words."""
    return Scratch("missed products", (width * used, round_up(model_width, ROW_ALIGNMENT)), "int32")


def piece_bytes(experts: int, expert_bytes: int) -> int:
    """Experts travel to a card in pieces of this size. One holds at least a whole expert."""
    return round_up(max(expert_bytes, min(_PIECE_BYTES, experts * expert_bytes // (2 * RING_PIECES))), 256)


def hidden_input(width: int, used: int, columns: int, weight_type: str) -> list[Scratch]:
    """Of the experts' down product."""
    if weight_type in BLOCK_TYPES:
        return [quantized("hidden", width * used, columns, weight_type)]
    return staged("hidden", width, used, columns, weight_type)


def linear_input(width: int, groups: int, columns: int, weight_type: str) -> list[Scratch]:
    """It is kept in both forms, so that a plan holds for any kind of card."""
    floats = staged("staged", width, groups, columns, weight_type)
    return (
        [*floats, quantized("staged", width * groups, columns, weight_type)] if weight_type in BLOCK_TYPES else floats
    )


def scratch(op: OpSizes, shape: BatchShape, capacity: int, key_bits: int) -> list[Scratch]:
    """All that one op asks for in one captured step. A sequence has up to `capacity` positions."""
    width = shape.width
    match op:
        case LinearSizes():
            sums = split_k(width) if shape.is_decode else []
            return [*linear_input(width, op.groups, op.columns, op.weight_type), *sums]
        case ExpertSizes():
            arrivals = [expert_arrivals(op.hidden), expert_arrivals(op.width)]
            return [
                *linear_input(width, 1, op.width, op.gate_type),
                *linear_input(width, 1, op.width, op.up_type),
                *hidden_input(width, op.used, op.hidden, op.down_type),
                expert_products("gate", width, op),
                expert_products("up", width, op),
                expert_products("down", width, op),
                *(arrivals if width <= TOKENS else sorted_pairs(width, op.count, op.used)),
            ]
        case CachedExpertSizes():
            return [missed_products(width, op.used, op.width)] if shape.is_decode else []
        case AttentionSizes():
            partials = attention_partials(shape, op.heads, op.head_size, attention_splits(op.kv_heads))
            return [queries(width, op.heads, op.head_size, key_bits), *partials]
        case SharedAttentionSizes():
            return attention_partials(shape, op.heads, op.head_size, SHARED_SPLITS)
        case IndexerSizes():
            return [entry_scores(width, capacity, op.ratio)]
        case DeltaRuleSizes():
            return [convolved(shape, op.columns)]
        case SamplerSizes():
            return sampler(width, op.vocabulary)
        case TransferSizes():
            return [packet(width, op.words)]


def weight_bytes(weight_type: str, count: int, rows: int, columns: int) -> int:
    return count * round_up(rows, PANEL) * packed_row_bytes(weight_type, round_up(columns, 32))


def slot_bytes(kind: CacheType, head_size: int) -> int:
    """Of one head's key or value at one position."""
    return kind.head_bytes(head_size)

"""The sizes of what the CUDA back end allocates. The ops and the memory plan both take them from here."""

from longdraft.gguf_loader.blocks import packed_row_bytes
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
    attention_splits,
    expert_segment_columns,
)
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
    TransferSizes,
    convolved,
    entry_scores,
)
from longdraft.runtime.backends.sizes import MAX_USED_EXPERTS, BatchShape, ceil_div, round_up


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


def stored_segments(width: int, rows: int, columns: int, used: int) -> int:
    """How many partial results an expert product stores for each pair. Prefill adds them up first."""
    return ceil_div(columns, expert_segment_columns(rows, columns, used)) if width <= TOKENS else 1


def expert_products(purpose: str, width: int, rows: int, columns: int, used: int) -> Scratch:
    return Scratch.rows(purpose, width * used * stored_segments(width, rows, columns, used), rows)


def expert_arrivals(rows: int) -> Scratch:
    """A counter for each pair, or for each panel."""
    return Scratch("expert arrivals", (max(ceil_div(rows, PANEL), TOKENS * MAX_USED_EXPERTS),), "int32")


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


def scratch(op: OpSizes, shape: BatchShape, capacity: int, key_bits: int) -> list[Scratch]:
    """All that one op asks for in one captured step. A sequence has up to `capacity` positions."""
    width = shape.width
    match op:
        case LinearSizes():
            sums = split_k(width) if shape.is_decode else []
            return [*staged("staged", width, op.groups, op.columns, op.weight_type), *sums]
        case ExpertSizes():
            arrivals = [expert_arrivals(op.hidden), expert_arrivals(op.width)]
            return [
                *staged("staged", width, 1, op.width, op.gate_type),
                *staged("staged", width, 1, op.width, op.up_type),
                *staged("hidden", width, op.used, op.hidden, op.down_type),
                expert_products("gate", width, op.hidden, op.width, op.used),
                expert_products("up", width, op.hidden, op.width, op.used),
                expert_products("down", width, op.width, op.hidden, op.used),
                *(arrivals if width <= TOKENS else sorted_pairs(width, op.count, op.used)),
            ]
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

"""The memory that a placed model takes on each device, from its headers. Tests compare this with real allocations."""

from collections.abc import Set
from dataclasses import dataclass

from gguf_loader.blocks import BLOCK_TYPES, packed_row_bytes
from gguf_loader.tensors import StoredTensor
from runtime.backends.cache_types import CACHE_TYPES, CacheType
from runtime.backends.cuda.tiles import PANEL, SPLIT_PROGRAMS, TOKENS, WIDE, WORKERS
from runtime.backends.sampling_rule import NUDGE_WORDS
from runtime.backends.sizes import ATTENTION_PART, MAX_SCORED_ROWS, ROW_ALIGNMENT, round_up, step_widths
from runtime.execution.devices import Device
from runtime.models.loading import Memory
from runtime.models.survey import Cache, Needs

# Compiled kernels, the tokenizer, and weights in transit while loading. The figure for a card is an estimate.
PROGRAM_BYTES = {"cpu": 64 << 20, "reference": 64 << 20, "cuda": 256 << 20}
_GRAPH_BYTES_PER_TENSOR = {"cpu": 2 * 256, "reference": 0, "cuda": 3 * 8192}  # calls, times the bytes of each
_TABLE_BYTES = 64 << 10  # lookup tables, angles and settings
_SEGMENT_BYTES = {"cpu": 0, "reference": 0, "cuda": SPLIT_PROGRAMS * 4 * (TOKENS * PANEL + 1)}  # once on a device


@dataclass(frozen=True)
class Stage:
    """A run of units on one device. The experts of the `hosted` layers are on `host`."""

    device: Device
    units: range
    host: Device | None = None
    hosted: frozenset[int] = frozenset()


Placement = tuple[Stage, ...]


@dataclass(frozen=True)
class EngineSettings:
    context: int
    chunk: int = 512  # rows of a prompt in one step
    graphs: bool = True
    cache_types: tuple[CacheType, CacheType] = (CACHE_TYPES["f16"], CACHE_TYPES["f16"])
    snapshots: int = 0  # of the state that a step overwrites

    @property
    def prompt_rows(self) -> int:
        return min(self.chunk, self.context)

    @property
    def widths(self) -> list[int]:
        return step_widths(self.prompt_rows)


@dataclass(frozen=True)
class Footprint:
    weights: int = 0
    caches: int = 0
    buffers: int = 0
    graphs: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.caches + self.buffers + self.graphs


def weight_bytes(tensor: StoredTensor, backend: str) -> int:
    columns = tensor.shape[-1]
    if len(tensor.shape) == 1 or backend == "reference":
        return 4 * tensor.rows * columns
    count, rows = tensor.rows // tensor.shape[-2], tensor.shape[-2]
    if backend == "cuda":
        return count * round_up(rows, PANEL) * packed_row_bytes(tensor.type, round_up(columns, 32))
    return count * round_up(rows, ROW_ALIGNMENT) * packed_row_bytes(tensor.type, columns)


def memory_shape(kind: Memory, settings: EngineSettings) -> tuple[int, int, int]:
    """Its rows, its columns and the bytes of a number."""
    rows = kind.rows + kind.holds_a_step * settings.widths[-1]
    if kind.positions_per_row:
        rows += settings.context // kind.positions_per_row + 1
    return rows, kind.columns, 2 if kind.cached and settings.cache_types[0].bits < 32 else 4


def _cache_bytes(cache: Cache, settings: EngineSettings, backend: str) -> int:
    head_size = round_up(cache.head_size, ROW_ALIGNMENT) if backend == "cpu" else cache.head_size
    types = [CACHE_TYPES["f32"]] * 2 if backend == "reference" else settings.cache_types
    positions = round_up(settings.context, ATTENTION_PART)
    return positions * cache.kv_heads * sum(kind.head_bytes(head_size) for kind in types)


def state_bytes(needs: Needs, settings: EngineSettings, backend: str) -> int:
    total = sum(_cache_bytes(cache, settings, backend) for cache in needs.caches)
    for _, kind in needs.memories:
        rows, columns, size = memory_shape(kind, settings)
        total += (rows + settings.snapshots * kind.rows) * columns * size
    return total


def _row_bytes(columns: int) -> int:
    return 4 * round_up(columns, ROW_ALIGNMENT)


def _work_space(needs: Needs, settings: EngineSettings, backend: str) -> int:
    """What ops keep between their own kernels. All stages of a device share it."""
    if backend == "reference":
        return 0

    def widths(is_short: bool) -> list[int]:
        return [MAX_SCORED_ROWS] if is_short else settings.widths

    declared = {
        (name, width * per_token + extra, settings.context // per + 1 if per else columns)
        for name, columns, per_token, extra, per, is_short in needs.work
        for width in widths(is_short)
    }
    total = sum(rows * _row_bytes(columns) for _, rows, columns in declared)
    for logits in (buffer for buffer in needs.buffers if buffer.name == "logits"):
        total += MAX_SCORED_ROWS * (4 * _row_bytes(logits.columns + 32) + _row_bytes(NUDGE_WORDS))
    inputs = {(p.type, p.shape[-1], n * p.inputs_per_token) for p in needs.products for n in widths(p.is_short)}
    if backend == "cpu":
        sizes = ((n * 5 // 4 if name in BLOCK_TYPES else _row_bytes(n), rows) for name, n, rows in inputs)
        return total + sum(size * round_up(rows, 8) for size, rows in sizes)
    staged = {(4 if name == "F32" else 2, round_up(n, 32), round_up(rows, WIDE * TOKENS)) for name, n, rows in inputs}
    total += sum(size * columns * rows for size, columns, rows in staged)
    for heads, size in {(cache.heads, cache.head_size) for cache in needs.caches}:
        query = size * max(settings.cache_types[0].bits, 16) // 8
        total += sum(settings.widths) * (heads * (query + 4 * WORKERS * (size + 2)) + 4)
    return total


def footprint(
    stages: list[Needs], settings: EngineSettings, backend: str, loaded: Set[StoredTensor] = frozenset()
) -> Footprint:
    """Of all the stages on one device. The `loaded` weights are there anyway, with the sums of their segments."""
    if not stages:
        return Footprint()
    needs = Needs.of(stages)
    buffers = sum(
        (MAX_SCORED_ROWS if buffer.is_short else settings.widths[-1]) * _row_bytes(buffer.columns)
        for stage in stages
        for buffer in stage.buffers
    )
    buffers += 0 if loaded else _SEGMENT_BYTES[backend]
    return Footprint(
        weights=sum(weight_bytes(tensor, backend) for tensor in needs.tensors - loaded),
        caches=state_bytes(needs, settings, backend),
        buffers=buffers + len(stages) * 4 * settings.context + _TABLE_BYTES + _work_space(needs, settings, backend),
        graphs=settings.graphs * len(settings.widths) * len(needs.tensors) * _GRAPH_BYTES_PER_TENSOR[backend],
    )

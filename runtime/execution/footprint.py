"""The memory that a placed model takes on each device, from its headers. Tests compare this with real allocations."""

from dataclasses import dataclass

from gguf_loader.blocks import BLOCK_TYPES, packed_row_bytes
from gguf_loader.header import StoredTensor
from runtime.backends.cache_types import CACHE_TYPES, CacheType
from runtime.backends.cuda.tiles import PANEL, TOKENS, WIDE, WORKERS, most_segments
from runtime.backends.sizes import ATTENTION_PART, MAX_SCORED_ROWS, ROW_ALIGNMENT, round_up, step_widths
from runtime.execution.devices import Device
from runtime.models.layers import Buffers
from runtime.models.model import Model

# Compiled kernels, the tokenizer, and weights in transit while loading. The figure for a card is an estimate.
PROGRAM_BYTES = {"cpu": 64 << 20, "reference": 64 << 20, "cuda": 256 << 20}
_GRAPH_BYTES_PER_LAYER = {"cpu": 13 * 192, "reference": 0, "cuda": 21 * 8192}  # calls, times the bytes of each
_TABLE_BYTES = 64 << 10  # lookup tables, angles and settings


@dataclass(frozen=True)
class Stage:
    """A run of units on one device."""

    device: Device
    units: range


Placement = tuple[Stage, ...]


@dataclass(frozen=True)
class EngineSettings:
    context: int
    chunk: int = 512  # rows of a prompt in one step
    graphs: bool = True
    cache_types: tuple[CacheType, CacheType] = (CACHE_TYPES["f16"], CACHE_TYPES["f16"])

    @property
    def widths(self) -> list[int]:
        return step_widths(min(self.chunk, self.context))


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
    if backend == "cuda":
        return round_up(tensor.rows, PANEL) * packed_row_bytes(tensor.type, round_up(columns, 32))
    return round_up(tensor.rows, ROW_ALIGNMENT) * packed_row_bytes(tensor.type, columns)


def cache_bytes(model: Model, settings: EngineSettings, backend: str) -> int:
    """Of one layer."""
    shape = model.wiring.shape
    head_size = round_up(shape.head_size, ROW_ALIGNMENT) if backend == "cpu" else shape.head_size
    types = [CACHE_TYPES["f32"]] * 2 if backend == "reference" else settings.cache_types
    return (
        round_up(settings.context, ATTENTION_PART) * shape.kv_heads * sum(kind.head_bytes(head_size) for kind in types)
    )


def _row_bytes(columns: int) -> int:
    return 4 * round_up(columns, ROW_ALIGNMENT)


def _work_space(model: Model, settings: EngineSettings, tensors: set[StoredTensor], backend: str) -> int:
    """What ops keep between their own kernels. All stages of a device share it."""
    matrices, shape = [tensor for tensor in tensors if len(tensor.shape) == 2], model.wiring.shape
    rows = sum(round_up(width, WIDE * TOKENS if backend == "cuda" else 8) for width in settings.widths)
    if backend == "cpu":
        inputs = {(tensor.type, tensor.shape[1]) for tensor in matrices}
        return rows * sum(n * 5 // 4 if name in BLOCK_TYPES else _row_bytes(n) for name, n in inputs)
    if backend == "reference":
        return 0
    staged = sum(size * n for size, n in {(4 if t.type == "F32" else 2, round_up(t.shape[1], 32)) for t in matrices})
    segments = {(most_segments(*tensor.shape), round_up(tensor.rows, PANEL)) for tensor in matrices}
    query = shape.head_size * max(settings.cache_types[0].bits, 16) // 8
    attention = sum(settings.widths) * (shape.heads * (query + 4 * WORKERS * (shape.head_size + 2)) + 4)
    return rows * staged + attention + sum(4 * TOKENS * count * size for count, size in segments if count > 1)


def footprint(model: Model, settings: EngineSettings, backend: str, runs: list[range]) -> Footprint:
    """Of all the stages on one device."""
    if not runs:
        return Footprint()
    shape, vocabulary = model.wiring.shape, model.wiring.vocabulary
    tensors = set().union(*map(model.tensors, runs))
    scores = any(shape.layers in units for units in runs)
    layers = sum(map(len, runs)) - scores
    per_stage = settings.widths[-1] * sum(map(_row_bytes, Buffers.columns(shape))) + 4 * settings.context
    head = MAX_SCORED_ROWS * (
        _row_bytes(shape.width) + 5 * _row_bytes(vocabulary + 32)
    )  # logits, and the sampler's lists
    return Footprint(
        weights=sum(weight_bytes(tensor, backend) for tensor in tensors),
        caches=layers * cache_bytes(model, settings, backend),
        buffers=len(runs) * per_stage + scores * head + _TABLE_BYTES + _work_space(model, settings, tensors, backend),
        graphs=settings.graphs * len(settings.widths) * (layers + len(runs)) * _GRAPH_BYTES_PER_LAYER[backend],
    )

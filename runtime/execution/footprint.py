"""The memory that a placed model takes on each device, from its headers. Tests compare this with real allocations."""

from dataclasses import dataclass

from gguf_loader.tensors import StoredTensor
from runtime.backends.cpu import layout as cpu_layout
from runtime.backends.cuda import layout as cuda_layout
from runtime.backends.reference import layout as reference_layout
from runtime.backends.sampling_rule import OFFSET_WORDS, mask_words
from runtime.backends.scratch import SamplerSizes, Scratch
from runtime.backends.sizes import ATTENTION_PART, MAX_SCORED_ROWS, ROW_ALIGNMENT, round_up
from runtime.execution.settings import EngineSettings
from runtime.models.dry_run import Cache, Requirements
from runtime.models.loading import StateSpec

# Compiled kernels, the tokenizer, and weights in transit while loading. The figure for a card is an estimate.
PROGRAM_BYTES = {"cpu": 64 << 20, "reference": 64 << 20, "cuda": 256 << 20}
_GRAPH_BYTES_PER_TENSOR = {"cpu": 2 * 256, "reference": 0, "cuda": 3 * 8192}  # calls, times the bytes of each
_TABLE_BYTES = 64 << 10  # lookup tables, angles and settings
_LAYOUTS = {"cpu": cpu_layout, "cuda": cuda_layout, "reference": reference_layout}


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
    if len(tensor.shape) == 1:
        return 4 * columns
    rows = tensor.shape[-2]
    return _LAYOUTS[backend].weight_bytes(tensor.type, tensor.rows // rows, rows, columns)


def memory_shape(kind: StateSpec, settings: EngineSettings) -> tuple[int, int, int]:
    """Its rows, its columns and the bytes of a number."""
    rows = kind.rows + kind.holds_a_step * settings.widths[-1]
    if kind.positions_per_row:
        rows += settings.context // kind.positions_per_row + 1
    return rows, kind.columns, 2 if kind.cached and settings.cache_types[0].bits < 32 else 4


def cache_bytes(cache: Cache, settings: EngineSettings, backend: str) -> int:
    slot = sum(_LAYOUTS[backend].slot_bytes(kind, cache.head_size) for kind in settings.cache_types)
    return round_up(settings.context, ATTENTION_PART) * cache.kv_heads * slot


def state_bytes(needs: Requirements, settings: EngineSettings, backend: str) -> int:
    total = sum(cache_bytes(cache, settings, backend) for cache in needs.caches)
    for _, kind in needs.memories:
        rows, columns, size = memory_shape(kind, settings)
        total += (rows + settings.snapshots * kind.rows) * columns * size
    return total


def _row_bytes(columns: int) -> int:
    return 4 * round_up(columns, ROW_ALIGNMENT)


def scratch_buffers(needs: Requirements, settings: EngineSettings, backend: str) -> set[Scratch]:
    """What the ops keep between their own kernels. Everything on a device shares the buffers that are alike."""
    return {
        scratch
        for op in needs.ops
        for width in ([MAX_SCORED_ROWS] if op.is_short else settings.widths)
        for scratch in _LAYOUTS[backend].scratch(op.sizes, width, settings.context, settings.cache_types[0].bits)
    }


def _sampler_input_bytes(needs: Requirements) -> int:
    """The masks and the logit biases that the host sends."""
    vocabularies = [op.sizes.vocabulary for op in needs.ops if isinstance(op.sizes, SamplerSizes)]
    return sum(MAX_SCORED_ROWS * 4 * (mask_words(vocabulary) + OFFSET_WORDS) for vocabulary in vocabularies)


def footprint(
    stages: list[Requirements],
    settings: EngineSettings,
    backend: str,
    beside: tuple[Requirements, EngineSettings] | None = None,
) -> Footprint:
    """Of all the stages on one device. The weights and the scratch buffers of the model `beside` them cost nothing."""
    if not stages:
        return Footprint()
    needs = Requirements.of(stages)
    tensors, scratch = needs.tensors, scratch_buffers(needs, settings, backend)
    if beside:
        tensors = tensors - beside[0].tensors
        scratch -= scratch_buffers(*beside, backend)
    activations = sum(
        (MAX_SCORED_ROWS if buffer.is_short else settings.widths[-1]) * _row_bytes(buffer.columns)
        for stage in stages
        for buffer in stage.buffers
    )
    inputs = len(stages) * 4 * settings.context + _sampler_input_bytes(needs) + _TABLE_BYTES
    return Footprint(
        weights=sum(weight_bytes(tensor, backend) for tensor in tensors),
        caches=state_bytes(needs, settings, backend),
        buffers=activations + inputs + sum(each.nbytes for each in scratch),
        graphs=settings.graphs * len(settings.widths) * len(needs.tensors) * _GRAPH_BYTES_PER_TENSOR[backend],
    )

"""The memory that a placed model takes on each device, from its headers. Tests compare this with real allocations."""

import math
from collections import Counter
from dataclasses import dataclass

from longdraft.gguf_loader.tensors import StoredTensor
from longdraft.runtime.backends.cache_types import FIRST_EXACT, q8_row_bytes, tail_of
from longdraft.runtime.backends.cpu import layout as cpu_layout
from longdraft.runtime.backends.cuda import layout as cuda_layout
from longdraft.runtime.backends.reference import layout as reference_layout
from longdraft.runtime.backends.sampling_rule import OFFSET_WORDS, mask_words
from longdraft.runtime.backends.scratch import SamplerSizes, Scratch
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS, PAGE, ROW_ALIGNMENT, ceil_div, round_up
from longdraft.runtime.models.dry_run import Cache, Requirements
from longdraft.runtime.models.loading import StateSpec
from longdraft.runtime.planning.settings import EngineSettings

# Compiled kernels, the tokenizer, and weights in transit while loading. The figure for a card is an estimate.
PROGRAM_BYTES = {"cpu": 64 << 20, "reference": 64 << 20, "cuda": 256 << 20}
_GRAPH_BYTES_PER_TENSOR = {"cpu": 2 * 256, "reference": 0, "cuda": 3 * 8192}  # calls, times the bytes of each
_TABLE_BYTES = 256 << 10  # codebooks, lookup tables, angles and settings
_LAYOUTS = {"cpu": cpu_layout, "cuda": cuda_layout, "reference": reference_layout}


@dataclass(frozen=True)
class Footprint:
    weights: int = 0
    caches: int = 0
    buffers: int = 0
    graphs: int = 0
    expert_cache: int = 0
    mapped: int = 0  # further weights, which are on disk and not in the total

    @property
    def total(self) -> int:
        return self.weights + self.caches + self.buffers + self.graphs + self.expert_cache


def weight_bytes(tensor: StoredTensor, backend: str) -> int:
    columns = tensor.shape[-1]
    if len(tensor.shape) == 1:
        return 4 * columns
    rows = tensor.shape[-2]
    return _LAYOUTS[backend].weight_bytes(tensor.type, tensor.rows // rows, rows, columns)


def memory_shape(kind: StateSpec, settings: EngineSettings) -> tuple[int, ...]:
    if kind.positions_per_row:
        columns = q8_row_bytes(kind.columns) if number_bytes(kind, settings) == 1 else kind.columns
        return settings.pages * (PAGE // kind.positions_per_row), columns
    rows = kind.rows + settings.width if kind.holds_a_step else kind.rows
    return settings.slots, rows, kind.columns


def number_bytes(kind: StateSpec, settings: EngineSettings) -> int:
    """Of the quantized cache types, only `q8_0` gets here, and only for latents."""
    return 2 if kind.halves else settings.cache_types[0].bits // 8 if kind.cached else 4


def buffer_rows(is_short: bool, settings: EngineSettings) -> int:
    return settings.scored_rows if is_short else settings.width


def window_pages(window: int) -> int:
    """The most pages that a window can touch, with the rows that may yet be taken back. A snapshot keeps these."""
    return ceil_div(window + MAX_SPAN_ROWS, PAGE) + 1


def ring_pages(window: int, settings: EngineSettings) -> int:
    """A step writes all its rows before any of them attends, so they must not land on the first row's window."""
    return max(window_pages(window), ceil_div(window + MAX_SPAN_ROWS + settings.width, PAGE))


def cache_bytes(cache: Cache, settings: EngineSettings, backend: str) -> int:
    if not cache.has_pages:
        return 0
    per_head = sum(_LAYOUTS[backend].slot_bytes(kind, cache.head_size) for kind in settings.cache_types)
    pages = settings.pages
    if cache.window:
        pages = settings.slots * ring_pages(cache.window, settings) + settings.snapshots * window_pages(cache.window)
    return pages * PAGE * cache.kv_heads * per_head


def exact_copies(kv_heads: int, head_size: int, settings: EngineSettings) -> dict[str, StateSpec]:
    """The memories that hold a quantized cache's first and latest tokens, if it keeps them exact."""
    columns, tail = 2 * kv_heads * head_size, tail_of(settings.cache_types)
    if not tail:
        return {}
    return {
        "first tokens": StateSpec(columns, FIRST_EXACT, halves=True),
        "latest tokens": StateSpec(columns, tail + MAX_SPAN_ROWS, is_ring=True, halves=True),
    }


def _memory_bytes(kind: StateSpec, settings: EngineSettings) -> int:
    numbers = math.prod(memory_shape(kind, settings)) + settings.snapshots * kind.rows * kind.columns
    return numbers * number_bytes(kind, settings)


def _whole_cache_bytes(cache: Cache, settings: EngineSettings, backend: str) -> int:
    copies = exact_copies(cache.kv_heads, cache.head_size, settings).values()
    return cache_bytes(cache, settings, backend) + sum(_memory_bytes(kind, settings) for kind in copies)


def state_bytes(needs: Requirements, settings: EngineSettings, backend: str) -> int:
    caches = sum(_whole_cache_bytes(cache, settings, backend) for cache in needs.caches)
    return caches + sum(_memory_bytes(kind, settings) for _, kind in needs.memories)


def _row_bytes(columns: int) -> int:
    return 4 * round_up(columns, ROW_ALIGNMENT)


def scratch_buffers(needs: Requirements, settings: EngineSettings, backend: str) -> set[Scratch]:
    """What the ops keep between their own kernels. Everything on a device shares the buffers that are alike."""
    capacity, key_bits = settings.context_pages * PAGE, settings.cache_types[0].bits
    return {
        scratch
        for op in needs.ops
        for shape in (settings.scored_shapes if op.is_short else settings.shapes)
        for scratch in _LAYOUTS[backend].scratch(op.sizes, shape, capacity, key_bits)
    }


def _sampler_input_bytes(needs: Requirements, settings: EngineSettings) -> int:
    """The histories, the masks and the logit biases that the host sends."""
    vocabularies = [op.sizes.vocabulary for op in needs.ops if isinstance(op.sizes, SamplerSizes)]
    filter_words = sum(mask_words(vocabulary) + OFFSET_WORDS for vocabulary in vocabularies)
    return 4 * (settings.scored_rows * filter_words + len(vocabularies) * settings.slots * settings.context)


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
    # Stages that share a layer's keys and values each have a cache of them.
    repeats = Counter(cache for stage in stages for cache in stage.caches) - Counter(needs.caches)
    activations = sum(
        buffer_rows(buffer.is_short, settings) * _row_bytes(buffer.columns)
        for stage in stages
        for buffer in stage.buffers
    )
    if tail_of(settings.cache_types):  # the step's own exact copies
        sizes = (size for stage in stages for size in {cache.kv_heads * cache.head_size for cache in stage.caches})
        activations += sum(settings.width * 4 * size for size in sizes)
    windows = sum(len({cache.window for cache in stage.caches} - {0}) for stage in stages)
    page_tables = (len(stages) + windows) * 4 * settings.slots * (settings.context_pages + 1)
    inputs = page_tables + _sampler_input_bytes(needs, settings) + _TABLE_BYTES
    captured_shapes = len(settings.shapes) if settings.graphs else 0
    return Footprint(
        weights=sum(weight_bytes(tensor, backend) for tensor in tensors),
        caches=state_bytes(needs, settings, backend)
        + sum(_whole_cache_bytes(x, settings, backend) for x in repeats.elements()),
        buffers=activations + inputs + sum(each.nbytes for each in scratch),
        graphs=captured_shapes * len(needs.tensors) * _GRAPH_BYTES_PER_TENSOR[backend],
    )

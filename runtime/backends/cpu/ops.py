"""Each op as calls of compiled kernels."""

from __future__ import annotations

import math
import struct
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from longdraft.runtime.backends.backend import Step
from longdraft.runtime.backends.cache_types import CACHE_TYPES
from longdraft.runtime.backends.cpu import (
    attention,
    compressed,
    delta_rule,
    extend_drafts,
    lattice,
    layout,
    matmul,
    packing,
    rope,
    rows,
    sample,
    shared_attention,
    staging,
    streams,
)
from longdraft.runtime.backends.cpu.compiler import Emitter, compiled
from longdraft.runtime.backends.cpu.experts import copy_runs, group_pairs, read_ahead, route, weigh_pairs
from longdraft.runtime.backends.cpu.flash_attention import merge_segments
from longdraft.runtime.backends.cpu.isa import Isa
from longdraft.runtime.backends.cpu.pool import Pool, make_table
from longdraft.runtime.backends.ops import (
    AttentionArgs,
    Batch,
    Candidates,
    Compressor,
    DeltaRule,
    Experts,
    Glu,
    Index,
    Lattice,
    Norm,
    Normed,
    Plain,
    Projection,
    Rescale,
    RopeAngles,
    Routing,
    RoutingRule,
    SamplerBuffers,
    SharedAttentionArgs,
    SigmoidGated,
    Source,
    StreamMix,
    Weight,
)
from longdraft.runtime.backends.scratch import convolved, entry_scores
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS, ceil_div, round_up
from longdraft.runtime.backends.workspace import Workspace

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

    Argument = Batch | Tensor | int | float


_TILE_BYTES = 256 << 10  # of weights; long enough to stream well
_TILES_PER_THREAD = 6  # so that the threads finish together


def _words(argument: Argument) -> list[int]:
    """The words that a kernel reads for an argument. Missing words are 0."""
    if isinstance(argument, Batch):
        return [argument.table.data_ptr()]
    if isinstance(argument, float):
        return list(struct.unpack("i", struct.pack("f", argument)))
    if isinstance(argument, int):
        return [argument]
    if argument.ndim == 1:
        return [argument.data_ptr()]
    matrix = [argument.data_ptr(), argument.stride(-2) * argument.element_size()]
    return matrix if argument.ndim == 2 else [*matrix, argument.shape[1]]  # rings also have their length


def _optional(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _norm(norm: Norm | None) -> tuple[int, float]:
    return (norm.scale.data_ptr(), float(norm.eps)) if norm else (0, 0.0)


def _mix(mix: StreamMix) -> tuple[Argument, ...]:
    return mix.mixes, mix.base, mix.scale, float(mix.eps), mix.rounds


def _vector_type(tensor: Tensor) -> str:
    return {1: "Q8_0", 2: "F16", 4: "F32"}[tensor.element_size()]


class CpuOps:
    def __init__(self, isa: Isa, threads: int, workspace: Workspace, experts_on_disk: bool = False) -> None:
        self._isa, self._threads = isa, threads
        self.pool = Pool(isa, threads)
        self._workspace = workspace
        self._experts_on_disk = experts_on_disk
        self._recording: list[list[int]] | None = None

    def _launch(self, kernel: tuple[Emitter, *tuple[Hashable, ...]], *arguments: Argument) -> None:
        """Run a kernel now, or add it to the table that is being recorded."""
        call = [compiled(self._isa, *kernel).address, *(word for argument in arguments for word in _words(argument))]
        if self._recording is None:
            self.pool.run(make_table([call]))
        else:
            self._recording.append(call)

    def record(self, step: Step) -> Step:
        self._recording = []
        try:
            step()
            table = make_table(self._recording)
        finally:
            self._recording = None
        return lambda: self.pool.run(table)

    def read_through(self, x: Tensor) -> None:
        self._launch((rows.read_through,), len(x), x)

    def embed(self, batch: Batch, table: Weight, out: Tensor, ids: Tensor | None = None) -> None:
        given = () if ids is None else (ids,)
        self._launch((packing.embed, table.type), batch, table.columns, table.data[0], out, *given)

    def rotation(
        self, batch: Batch, frequencies: Tensor, magnitude: float, out: RopeAngles, block: int = 1, offset: int = 0
    ) -> None:
        self._launch(
            (rope.rotation,),
            batch,
            frequencies,
            len(frequencies),
            block,
            offset,
            float(magnitude),
            out.cos,
            out.sin,
        )

    def linear(self, batch: Batch, source: Source, targets: Sequence[Projection], add: bool = False) -> None:
        if isinstance(source, Glu) and source.head_norm:
            self.per_head(batch, source.x, len(source.head_norm.scale), source.x, source.head_norm)
        staged = {name: self._stage(batch, source, name) for name in dict.fromkeys(w.type for w, _ in targets)}
        for weight, out in targets:
            arguments = (
                *self._tiling(batch, weight, 1),
                add,
                _optional(weight.bias),
                weight.data[0],
                staged[weight.type],
            )
            self._launch((matmul.matmul, weight.type), batch, *arguments, out)

    def linear_groups(self, batch: Batch, x: Tensor, stack: Weight, out: Tensor) -> None:
        count = stack.count
        staged = self._stage(batch, Plain(x.view(-1, stack.columns)), stack.type, count)
        self._multiply_stacked(
            batch, self._group(batch, count, count, None), stack, count, 1, staged, out.view(-1, stack.rows)
        )

    def per_head(
        self,
        batch: Batch,
        x: Tensor,
        size: int,
        out: Tensor,
        norm: Norm | None = None,
        angles: RopeAngles | None = None,
    ) -> None:
        rope_arguments = (angles.cos.shape[1], angles.cos, angles.sin) if angles else ()
        self._launch((rows.per_head,), batch, x.shape[1], size, *_norm(norm), x, out, *rope_arguments)

    def rescale(self, batch: Batch, x: Tensor, how: Rescale, out: Tensor) -> None:
        if how.centers:
            self._launch((rows.center,), batch, x.shape[1], x, out)
            return
        slope, period = how.temperature or (0, 0)
        numbers = float(how.factor), float(slope), period, how.add, _optional(how.gain), float(how.cap)
        gate = () if how.gate is None else (how.gate,)
        self._launch((rows.rescale,), batch, x.shape[1], how.groups, *_norm(how.norm), *numbers, x, out, *gate)

    def store(self, batch: Batch, k: Tensor, v: Tensor, how: AttentionArgs) -> None:
        self._rope_and_store(batch, how, 0, k, k, v)
        self._keep_tail(batch, how)

    def attend(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, how: AttentionArgs, out: Tensor) -> None:
        sharing = q.shape[1] // k.shape[1]
        self._rope_and_store(batch, how, sharing, q, k, v)
        mask, cache = how.mask, how.cache
        options, arguments = self._cache_arguments(batch, how)
        results = self._attention_results(batch, sharing * cache.heads, cache.head_size, how.sinks, out)
        sizes = self._attention_tiles(batch), q, mask.window, mask.first, mask.causal
        self._launch((attention.attention, *options), *results, *arguments, *sizes)
        self._launch((merge_segments, cache.head_size, cache.values.type), *results)
        self._keep_tail(batch, how)

    def _keep_tail(self, batch: Batch, how: AttentionArgs) -> None:
        if exact := how.cache.exact:
            self.remember(batch, exact.fresh, exact.ring)

    def route(self, batch: Batch, logits: Tensor, rule: RoutingRule, out: Routing) -> None:
        sizes = logits.shape[1], out.experts.shape[1]
        choice = _optional(rule.bias), _optional(rule.table), _optional(rule.expert_scales), float(rule.scale)
        kernel = route, rule.score, rule.normalized, rule.bias is not None, rule.groups, rule.used_groups
        self._launch((*kernel, out.experts.stride(0)), batch, *sizes, *choice, logits, out.experts, out.weights)

    def experts(self, batch: Batch, source: Source, routing: Routing, experts: Experts, out: Tensor, add: bool) -> None:
        down = self.expert_products(batch, source, routing, experts)
        self._launch((weigh_pairs,), batch, routing.experts.shape[1], out.shape[1], add, routing.weights, down, out)

    def expert_products(self, batch: Batch, source: Source, routing: Routing, experts: Experts) -> Tensor:
        """Each pair's result, before its weight. A pair is skipped if its expert is the number of experts."""
        used, hidden_size = routing.experts.shape[1], experts.up.rows
        gate, up, down = self._workspace.each(layout.expert_products(batch.width, used, hidden_size, experts.down.rows))
        work = self._group(batch, experts.up.count, used, routing.experts)
        if self._experts_on_disk:
            for stack in experts.stacks:
                self._launch((read_ahead,), work[0], stack.data[0].data_ptr(), stack.data[0].nbytes // stack.count)
        staged = {
            name: self._stage(batch, source, name) for name in dict.fromkeys((experts.gate.type, experts.up.type))
        }
        self._multiply_stacked(batch, work, experts.up, used, used, staged[experts.up.type], up)
        if experts.gate is experts.up:
            gate = up
        else:
            self._multiply_stacked(batch, work, experts.gate, used, used, staged[experts.gate.type], gate)
        gated = Glu(up[:, :hidden_size], gate, experts.limit, activation=experts.activation)
        hidden = self._stage(batch, gated, experts.down.type, used)
        self._multiply_stacked(batch, work, experts.down, used, 1, hidden, down)
        return down

    def copy_runs(self, runs: NDArray[np.int64]) -> None:
        """Copy memory with all threads. Each row has a source address, a target address and a number of bytes."""
        parts = ceil_div(int(runs[:, 2].max()), _TILE_BYTES)
        call = [compiled(self._isa, copy_runs).address, runs.ctypes.data, len(runs), parts]
        self.pool.run(make_table([call]), may_abort=False)

    def delta_rule(self, batch: Batch, x: Tensor, rule: DeltaRule, out: Tensor) -> None:
        work = self._workspace.get(convolved(batch.shape, x.shape[1]))
        heads = rule.key_heads, rule.value_heads
        constants = rule.conv_weights, rule.decay, rule.decay_bias, float(rule.eps)
        form = rule.head_size, rule.value_size, rule.mamba is not None
        bias, skip = (rule.mamba.conv_bias, rule.mamba.skip) if rule.mamba else (0, 0)
        self._launch((delta_rule.convolve, *form, rule.steps), batch, *heads, bias, *constants, x, rule.ring, work)
        self._launch((delta_rule.recur, *form), batch, *heads, rule.key_run, skip, rule.state[:, 0], work, out)
        self.remember(batch, x, rule.ring)

    def short_convolution(self, batch: Batch, x: Tensor, weights: Tensor, ring: Tensor, out: Tensor) -> None:
        channels = out.shape[1]
        self._launch((rows.short_convolution, len(weights) // channels), batch, channels, weights, x, ring, out)
        self.remember(batch, x, ring)

    def dilated_convolution(
        self, batch: Batch, x: Tensor, weights: Tensor, dilation: int, ring: Tensor, out: Tensor
    ) -> None:
        channels = x.shape[1]
        kernel = rows.dilated_convolution, len(weights) // channels, dilation
        self._launch(kernel, batch, channels, weights, x, ring, out)
        self.remember(batch, x, ring)

    def sum_gated_streams(self, batch: Batch, x: Tensor, gates: Tensor, out: Tensor) -> None:
        self._launch((streams.sum_gated_streams,), batch, out.shape[1], x, gates, out)

    def add_to_streams(self, batch: Batch, y: Tensor, weights: Tensor, x: Tensor) -> None:
        self._launch((streams.add_to_streams,), batch, y.shape[1], y, weights, x)

    def gate_by_match(self, batch: Batch, keys: Tensor, queries: Tensor, y: Tensor, out: Tensor) -> None:
        self._launch((streams.gate_by_match,), batch, y.shape[1], keys, queries, y, out)

    def merge_streams(self, batch: Batch, x: Tensor, mix: StreamMix | None, out: Tensor) -> None:
        self._launch((streams.merge_streams,), batch, out.shape[1], x, out, *(_mix(mix) if mix else ()))

    def spread_streams(self, batch: Batch, y: Tensor, mix: StreamMix, x: Tensor) -> None:
        self._launch((streams.spread_streams,), batch, y.shape[1], y, x, *_mix(mix))

    def compress(self, batch: Batch, x: Tensor, how: Compressor) -> None:
        kernel = compressed.compress, how.entries.shape[1], how.ratio, how.overlap, _vector_type(how.entries)
        constants = how.ape, how.angles.cos.shape[1], *_norm(how.norm)
        self._launch(kernel, batch, batch.pages, *constants, x, how.ring, how.entries, how.angles.cos, how.angles.sin)

    def choose_entries(self, batch: Batch, q: Tensor, weights: Tensor, index: Index) -> None:
        keys, ratio, chosen = index
        scores, top = self._workspace.get(entry_scores(batch.width, batch.capacity, ratio)), chosen.shape[1]
        kernel = compressed.score_entries, keys.shape[1], ratio, _vector_type(keys)
        self._launch(kernel, batch, batch.pages, weights.shape[1], top, q, weights, keys, scores)
        self._launch((compressed.select_entries, ratio), batch, batch.pages, top, scores, chosen)

    def attend_shared(self, batch: Batch, q: Tensor, how: SharedAttentionArgs, out: Tensor) -> None:
        is_dense = how.window is None and how.chosen is None
        features, stored = (how.size, how.key_size, how.value_size), _vector_type(how.ring)
        kernel = shared_attention.attend_shared, *features, how.ratio, how.block, stored, is_dense
        results = self._attention_results(batch, len(how.sinks), how.value_size, how.sinks, out)
        sizes = how.mask.window, how.mask.causal, how.most_entries
        lists = (each for each in (how.ring, how.entries, how.chosen) if each is not None)
        self._launch(kernel, *results, self._attention_tiles(batch), q, batch.pages, *sizes, *lists)
        self._launch((merge_segments, how.value_size, CACHE_TYPES["f32"]), *results)

    def scatter(self, batch: Batch, x: Tensor, columns: Tensor, out: Tensor) -> None:
        self._launch((rows.scatter,), batch, len(columns), columns, x, out)

    def remember(self, batch: Batch, x: Tensor, ring: Tensor) -> None:
        self._launch((rows.remember, _vector_type(x), _vector_type(ring)), batch, x.shape[1], x, ring)

    def store_entries(self, batch: Batch, x: Tensor, entries: Tensor) -> None:
        self._launch((rows.store_entries, x.shape[1], _vector_type(entries)), batch, batch.pages, x, entries)

    def take_rows(self, batch: Batch, x: Tensor, out: Tensor) -> None:
        self._launch((rows.take_rows,), batch, x.shape[1], x, out)

    def span_convolution(self, batch: Batch, x: Tensor, coefficients: Tensor, base: Tensor, out: Tensor) -> None:
        columns = x.shape[1]
        kernel = lattice.span_convolution, len(base) // columns, len(base) // coefficients.shape[1]
        self._launch(kernel, batch, columns, base, x, coefficients, out)

    def top_candidates(self, batch: Batch, logits: Tensor, out: Candidates) -> None:
        kernel = lattice.top_candidates, out.ids.shape[1], out.features is not None
        self._launch(kernel, batch, logits.shape[1], logits, out.ids, out.logits, out.slots, *(out.features or ()))

    def attend_candidates(self, batch: Batch, qkv: Tensor, bias: Tensor, count: int, heads: int, out: Tensor) -> None:
        kernel = lattice.attend_candidates, count, heads, out.shape[1] // count // heads
        self._launch(kernel, batch, bias, math.isqrt(len(bias) // heads), qkv, out)

    def score_candidates(self, batch: Batch, how: Lattice, logits: Tensor) -> None:
        found, gate = how.candidates, () if how.gate is None else (how.gate,)
        kernel = lattice.score_candidates, found.ids.shape[1], how.first.shape[1], how.adds_logits
        vectors = how.first, how.outgoing, how.incoming, *gate
        self._launch(kernel, batch, logits.shape[1], logits, found.ids, found.logits, found.slots, *vectors)

    def sample(self, batch: Batch, logits: Tensor, how: SamplerBuffers, picks: Tensor) -> None:
        work = self._workspace.get(layout.sampler(batch.width, logits.shape[1]))
        self._launch((sample.sample,), batch, *how, logits.shape[1], logits, work, picks)

    def extend(self, batch: Batch, picks: Tensor, confidence: Tensor | None, history: Tensor, drafts: Tensor) -> None:
        optional = () if confidence is None else (confidence,)
        self._launch((extend_drafts.extend,), batch, history, drafts, picks, *optional)

    def _cache_arguments(self, batch: Batch, how: AttentionArgs) -> tuple[tuple[Hashable, ...], tuple[Argument, ...]]:
        """What `Cache` takes: the options that are fixed in the code, and the kernel's arguments."""
        cache = how.cache
        options = cache.head_size, cache.keys.type, cache.values.type, cache.exact is not None
        copies = (exact.tail, exact.first, exact.ring, exact.fresh) if (exact := cache.exact) else ()
        return options, (batch.pages, cache.heads, cache.keys.data[0], cache.values.data[0], *copies)

    def _rope_and_store(self, batch: Batch, how: AttentionArgs, sharing: int, q: Tensor, k: Tensor, v: Tensor) -> None:
        options, cache = self._cache_arguments(batch, how)
        rope_arguments = how.angles.cos, how.angles.sin, *_norm(how.q_norm), *_norm(how.k_norm)
        self._launch((rope.rope_and_store, *options), batch, *cache, sharing, q, k, v, *rope_arguments)

    def _attention_results(
        self, batch: Batch, heads: int, value_size: int, sinks: Tensor | None, out: Tensor
    ) -> tuple[Argument, ...]:
        """The arguments of `flash_attention.Results`."""
        splits = self._workspace.get(layout.attention_splits(heads, value_size, batch.capacity))
        return batch, heads, _optional(sinks), splits, len(splits), out

    def _attention_tiles(self, batch: Batch) -> int:
        """How many to aim for. Those of a decoding step are nearly equal, so fewer will do."""
        return self._threads * (2 if batch.shape.is_decode else _TILES_PER_THREAD)

    def _tiling(self, batch: Batch, weight: Weight, matrices_used: int) -> tuple[int, int, int]:
        """The panels of one matrix, those of a tile, and the columns."""
        panels, panel_bytes = len(weight.data[0]) // weight.count, weight.data[0].shape[1]
        most = min(_TILE_BYTES // panel_bytes, panels * matrices_used // (_TILES_PER_THREAD * self._threads))
        at_once = self._isa.panels if batch.width > MAX_SPAN_ROWS else 1
        return panels, round_up(ceil_div(panels, ceil_div(panels, max(most, 1))), at_once), weight.columns

    def _group(self, batch: Batch, count: int, used: int, chosen: Tensor | None) -> tuple[Tensor, Tensor]:
        groups, order = self._workspace.each(layout.sorted_pairs(batch.width, count, used))
        self._launch((group_pairs,), batch, count, used, groups, order, *(() if chosen is None else (chosen,)))
        return groups, order

    def _multiply_stacked(
        self,
        batch: Batch,
        work: tuple[Tensor, Tensor],
        weight: Weight,
        used: int,
        pairs_per_input: int,
        staged: Tensor,
        out: Tensor,
    ) -> None:
        biases: tuple[Argument, ...] = (0, 0) if weight.bias is None else (weight.bias,)
        arguments = *work, *self._tiling(batch, weight, used), pairs_per_input, *biases, weight.data[0], staged, out
        self._launch((matmul.matmul_stacked, weight.type), *arguments)

    def _stage(self, batch: Batch, source: Source, type_name: str, per_token: int = 1) -> Tensor:
        columns = source.x.shape[1]
        staged = self._workspace.get(layout.staged(batch.width * per_token, columns, type_name))
        staged = staged.view(-1, self._isa.tokens * staged.shape[1])  # the rows of a batch are interleaved
        kind = type(source).__name__
        extra: tuple[Argument, ...] = ()
        if isinstance(source, Normed):
            extra = source.scale, float(source.eps)
        elif isinstance(source, SigmoidGated):
            extra = (source.gate,)
        elif isinstance(source, Glu):
            extra = source.gate, float(source.limit)
            if source.share is not None:
                kind, extra = "Shared", (*extra, source.share)
        activation = source.activation if isinstance(source, Glu) else None
        self._launch((staging.stage, type_name, kind, activation), batch, per_token, columns, staged, source.x, *extra)
        return staged

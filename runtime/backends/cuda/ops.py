"""Each op as launches of Triton kernels. Grids cover the span's width, and programs past the live rows return."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from triton import next_power_of_2

from runtime.backends.compile_progress import count_kernel
from runtime.backends.cuda import attention, matmul, rows, sample
from runtime.backends.cuda.device import Card
from runtime.backends.cuda.packing import Format
from runtime.backends.cuda.tiles import PANEL, QUERIES, TOKENS, WIDE, WORKERS, Tiles
from runtime.backends.ops import Gated, KvCache, Normed, Rotation, Source, Span, Target, Weight
from runtime.backends.sizes import ceil_div, round_up
from runtime.backends.workspace import Workspace

_SUMMED_ROWS = 256  # in a program of `add_segments`


def _head_sizes(head_size: int) -> dict[str, int]:
    return {"HEAD": head_size, "FEATURES": max(next_power_of_2(head_size), 16)}


def _whole_row(columns: int) -> dict[str, int]:
    size = next_power_of_2(round_up(columns, 32))
    return {"SIZE": size, "num_warps": min(max(size // 512, 1), 16)}


class CudaOps:
    def __init__(self, card: Card, zeros: Callable[..., Tensor]) -> None:
        self._card, self.tiles = card, Tiles(card.capability)
        self._workspace = Workspace(zeros)
        self._variants: set[object] = set()

    def _launch(self, kernel: Any, grid: tuple[int, ...], span: Span, *arguments: object, **options: object) -> None:
        if (variant := (kernel.__name__, *options.items())) not in self._variants:
            self._variants.add(variant)
            count_kernel()
        # The compiler could fuse a multiplication and an addition in one variant of a kernel and not in another.
        self._card.launch(kernel, grid, span.state, *arguments, enable_fp_fusion=False, **options)

    def embed(self, span: Span, tokens: Tensor, table: Weight, out: Tensor) -> None:
        step = self.tiles.step_columns(table.type, table.columns)
        grid = span.width, ceil_div(table.columns, step)
        arguments = tokens, table.data[:-1], table.data[-1], out, out.stride(0), table.columns
        self._launch(matmul.embed, grid, span, *arguments, STEP=step, FORMAT=Format.of(table.type))

    def rotation(self, span: Span, turns: Tensor, magnitude: float, out: Rotation) -> None:
        arguments = turns, float(magnitude), out.cos, out.sin, out.cos.stride(0)
        self._launch(attention.rotation, (span.width,), span, *arguments, num_warps=1, **_head_sizes(len(turns)))

    def linear(self, span: Span, source: Source, targets: Sequence[Target], add: bool = False) -> None:
        types = [torch.float32 if weight.type == "F32" else torch.float16 for weight, _ in targets]
        row_scales = self._workspace.get("row scales", span.width)
        staged = {dtype: self._stage(span, source, dtype, row_scales) for dtype in dict.fromkeys(types)}
        for (weight, out), dtype in zip(targets, types, strict=True):
            self._multiply(span, weight, staged[dtype], row_scales, out, add)

    def attend(self, span: Span, q: Tensor, k: Tensor, v: Tensor, turn: Rotation, cache: KvCache, out: Tensor) -> None:
        heads, sizes = q.shape[1] // cache.head_size, _head_sizes(cache.head_size)
        sharing, key_type, value_type = heads // cache.heads, cache.keys.type, cache.values.type
        query_type = torch.float32 if key_type.bits == 32 else torch.float16
        queries = self._workspace.get("queries", span.width, heads, cache.head_size, dtype=query_type)
        outputs = self._workspace.get("outputs", span.width, heads, WORKERS, cache.head_size)
        softmaxes = self._workspace.get("softmaxes", span.width, heads, WORKERS, 2)
        key_rounds, value_rounds = (t.mixed_features(cache.head_size).bit_length() - 1 for t in (key_type, value_type))
        stored = queries, cache.keys.data, cache.values.data, cache.capacity
        shared = {"SHARING": sharing, "KEY_BITS": key_type.bits, "VALUE_BITS": value_type.bits, **sizes}
        self._launch(
            attention.turn_and_store,
            (span.width, cache.heads),
            span,
            *(q, q.stride(0), k, v, k.stride(0), turn.cos, turn.sin, turn.cos.stride(0), *stored),
            KEY_ROUNDS=key_rounds,
            VALUE_ROUNDS=value_rounds,
            num_warps=1,
            **shared,
        )
        self._launch(
            attention.attend,
            (ceil_div(span.width * sharing, QUERIES), cache.heads, WORKERS),
            span,
            *(*stored, 1 / math.sqrt(cache.head_size), outputs, softmaxes),
            KEYS=self.tiles.step_keys(sizes["FEATURES"], max(key_type.bits, value_type.bits, 16) // 8),
            num_stages=self.tiles.stages(2),
            **shared,
        )
        arguments = outputs, softmaxes, out, out.stride(0)
        self._launch(attention.merge, (span.width, heads), span, *arguments, ROUNDS=value_rounds, **sizes)

    def take_rows(self, span: Span, whole: Span, x: Tensor, out: Tensor) -> None:
        self._launch(rows.take_rows, (span.width,), span, whole.state, x, out, x.stride(0), **_whole_row(x.shape[1]))

    def sample(self, span: Span, logits: Tensor, tokens: Tensor, settings: Tensor, picks: Tensor) -> None:
        shape = span.width, logits.stride(0)
        work, weights = self._workspace.get("penalized", *shape), self._workspace.get("weights", *shape)
        keys = self._workspace.get("rank keys", *shape, dtype=torch.int64)
        arguments = logits, logits.stride(0), logits.shape[1], tokens, settings, work, keys, weights, picks
        self._launch(sample.sample, (span.width,), span, *arguments, num_warps=8)

    def _stage(self, span: Span, source: Source, dtype: torch.dtype, row_scales: Tensor) -> Tensor:
        x, columns = source.x, source.x.shape[1]
        staged = self._workspace.get("staged", round_up(span.width, WIDE * TOKENS), round_up(columns, 32), dtype=dtype)
        other, eps = x, 0.0
        if isinstance(source, Normed):
            other, eps = source.scale, float(source.eps)
        elif isinstance(source, Gated):
            other = source.gate
        arguments = x, other, x.stride(0), eps, staged, staged.stride(0), row_scales, columns
        self._launch(rows.stage, (span.width,), span, *arguments, SOURCE=type(source).__name__, **_whole_row(columns))
        return staged

    def _multiply(self, span: Span, weight: Weight, x: Tensor, row_scales: Tensor, out: Tensor, add: bool) -> None:
        step = self.tiles.step_columns(weight.type, weight.columns)
        panels, steps = ceil_div(weight.rows, PANEL), ceil_div(weight.columns, step)
        segment_steps = self.tiles.segment_steps(weight.rows, weight.columns, step)
        segments = ceil_div(steps, segment_steps)
        split = span.width <= TOKENS and segments > 1
        batches = WIDE if span.width > TOKENS and self.tiles.tensor_cores and weight.type != "F32" else 1
        result = self._workspace.get("segments", segments * TOKENS, panels * PANEL) if split else out
        self._launch(
            matmul.matmul,
            (segments if split else ceil_div(span.width, batches * TOKENS), panels),
            span,
            *(weight.data[:-1], weight.data[-1]),  # the planes, then the lookup table
            *(x, x.stride(0), row_scales, result, result.stride(0), weight.rows, steps, segment_steps),
            BATCHES=batches,
            SPLIT=split,
            ADD=add and not split,
            STEP=step,
            num_stages=self.tiles.stages(5 if batches == 1 else 3),
            FORMAT=Format.of(weight.type),
        )
        if split:
            grid = span.width, ceil_div(weight.rows, _SUMMED_ROWS)
            arguments = result, result.stride(0), row_scales, out, out.stride(0), weight.rows
            self._launch(matmul.add_segments, grid, span, *arguments, SEGMENTS=segments, ADD=add, SIZE=_SUMMED_ROWS)

"""The launches that make up a matrix product."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from runtime.backends.cuda import experts, matmul, rows
from runtime.backends.cuda.launcher import Launcher, strided, whole_row
from runtime.backends.cuda.packing import Format
from runtime.backends.cuda.tiles import MERGED, PANEL, SPLIT_PROGRAMS, TOKENS, WIDE, Tiles, batch_programs
from runtime.backends.ops import Dimmed, Gated, Normed, Source, Span, Target, Weight
from runtime.backends.sizes import ceil_div, round_up
from runtime.backends.workspace import Workspace


class Staged(NamedTuple):
    values: Tensor
    stride: int
    row_scales: Tensor


class Products:
    def __init__(self, launch: Launcher, tiles: Tiles, workspace: Workspace) -> None:
        self._launch, self._tiles, self._workspace = launch, tiles, workspace

    def stage(self, span: Span, source: Source, weights: list[Weight], per_token: int = 1) -> list[Staged]:
        """The source as each weight reads it."""
        types = [torch.float32 if weight.type == "F32" else torch.float16 for weight in weights]
        staged = {dtype: self._stage(span, source, dtype, per_token) for dtype in dict.fromkeys(types)}
        return [staged[dtype] for dtype in types]

    def _stage(self, span: Span, source: Source, dtype: torch.dtype, per_token: int) -> Staged:
        count, columns = span.width * per_token, source.x.shape[1]
        values = self._workspace.get("staged", round_up(count, WIDE * TOKENS), round_up(columns, 32), dtype=dtype)
        staged = Staged(values, values.stride(0), self._workspace.get("row scales", count))
        other, number, share = None, 0.0, None
        if isinstance(source, Normed):
            other, number = source.scale, source.eps
        elif isinstance(source, Gated):
            other, number, share = source.gate, source.limit, source.share
        elif isinstance(source, Dimmed):
            other = source.gate
        arguments = span.state, *strided(source.x), *strided(other), float(number), *strided(share), *staged, columns
        options = {"SOURCE": type(source).__name__, "PER_TOKEN": per_token, **whole_row(columns)}
        self._launch(rows.stage, (count,), *arguments, **options)
        return staged

    def linear(self, span: Span, source: Source, targets: Sequence[Target], add: bool) -> None:
        """Weights that one variant of the kernel can read share a launch."""
        alike: dict[tuple[object, ...], tuple[Staged, list[Target]]] = {}
        for (weight, out), staged in zip(targets, self.stage(span, source, [w for w, _ in targets]), strict=True):
            key = weight.type, weight.bias is None, self._segment_steps(weight)
            alike.setdefault(key, (staged, []))[1].append((weight, out))
        for staged, group in alike.values():
            for first in range(0, len(group), MERGED):
                self._multiply(span, staged, group[first : first + MERGED], add)

    def _segment_steps(self, weight: Weight) -> int:
        step = self._tiles.step_columns(weight.type, weight.columns)
        return self._tiles.segment_steps(weight.rows, weight.columns, step)

    def _multiply(self, span: Span, x: Staged, targets: list[Target], add: bool) -> None:
        (weights, outs), first, tiles = zip(*targets, strict=True), targets[0][0], self._tiles
        step, is_short = tiles.step_columns(first.type, first.columns), span.width <= TOKENS
        steps, segment_steps = ceil_div(first.columns, step), self._segment_steps(first)
        segments = ceil_div(steps, segment_steps) if is_short else 1
        parts = self._workspace.get("segments", SPLIT_PROGRAMS, TOKENS * PANEL)
        arrivals = self._workspace.get("arrivals", SPLIT_PROGRAMS, dtype=torch.int32)
        batches = 1 if is_short else tiles.batches(first.type)
        self._launch(
            matmul.matmul,
            (segments * ceil_div(span.width, batches * TOKENS), sum(ceil_div(w.rows, PANEL) for w in weights)),
            span.state,
            tuple(zip(*(weight.data[:-1] for weight in weights), strict=True)),
            first.data[-1],  # the lookup table
            None if first.bias is None else tuple(weight.bias for weight in weights),
            *(outs, tuple(out.stride(0) for out in outs), tuple(weight.rows for weight in weights)),
            *(*x, parts, arrivals, steps, segment_steps),
            BATCHES=batches,
            SEGMENTS=segments,
            ADD=add,
            STEP=step,
            num_stages=tiles.stages(tiles.tuned.step_stages if batches == 1 else tiles.tuned.prompt_stages),
            FORMAT=Format.of(first.type),
        )

    def group(self, span: Span, count: int, used: int, chosen: Tensor | None) -> tuple[Tensor, Tensor]:
        groups = self._workspace.get("groups", count, 2, dtype=torch.int32)
        order = self._workspace.get("order", span.width * used, dtype=torch.int32)
        self._launch(experts.group_pairs, (count,), span.state, chosen, groups, order, USED=used, num_warps=1)
        return groups, order

    def multiply_stacked(
        self, work: tuple[Tensor, Tensor], weight: Weight, x: Staged, pairs_per_input: int, out: Tensor
    ) -> None:
        step, panels = self._tiles.step_columns(weight.type, weight.columns), ceil_div(weight.rows, PANEL)
        self._launch(
            experts.matmul_stacked,
            (panels, batch_programs(panels, len(work[1]))),
            *(*work, weight.data[:-1], weight.data[-1], *x, *strided(out), weight.rows, ceil_div(weight.columns, step)),
            COUNT=weight.count,
            SIZE=next_power_of_2(weight.count),
            PAIRS_PER_INPUT=pairs_per_input,
            STEP=step,
            num_stages=self._tiles.stages(self._tiles.tuned.step_stages),
            FORMAT=Format.of(weight.type),
        )

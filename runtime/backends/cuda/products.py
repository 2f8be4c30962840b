"""The launches that make up a matrix product."""

from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from runtime.backends.cuda import experts, matmul, rows
from runtime.backends.cuda.launcher import Launcher, strided, whole_row
from runtime.backends.cuda.packing import Format
from runtime.backends.cuda.tiles import PANEL, RUN, TOKENS, WIDE, Tiles, batch_programs
from runtime.backends.ops import Dimmed, Gated, Normed, Source, Span, Weight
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

    def multiply(self, span: Span, weight: Weight, x: Staged, out: Tensor, add: bool) -> None:
        step = self._tiles.step_columns(weight.type, weight.columns)
        panels, steps = ceil_div(weight.rows, PANEL), ceil_div(weight.columns, step)
        segment_steps = self._tiles.segment_steps(weight.rows, weight.columns, step)
        segments = ceil_div(steps, segment_steps)
        split = span.width <= TOKENS and segments > 1
        batches = WIDE if span.width > TOKENS and self._tiles.tensor_cores and weight.type != "F32" else 1
        result = self._workspace.get("segments", segments * TOKENS, panels * PANEL) if split else out
        self._launch(
            matmul.matmul,
            (segments if split else ceil_div(span.width, batches * TOKENS), panels),
            *(span.state, weight.data[:-1], weight.data[-1]),  # the planes, then the lookup table
            *(*x, None if split else weight.bias, *strided(result), weight.rows, steps, segment_steps),
            BATCHES=batches,
            SPLIT=split,
            ADD=add and not split,
            STEP=step,
            num_stages=self._tiles.stages(5 if batches == 1 else 3),
            FORMAT=Format.of(weight.type),
        )
        if split:
            grid = span.width, ceil_div(weight.rows, RUN)
            arguments = span.state, *strided(result), x.row_scales, weight.bias, *strided(out), weight.rows
            self._launch(matmul.add_segments, grid, *arguments, SEGMENTS=segments, ADD=add, SIZE=RUN)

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
            num_stages=self._tiles.stages(5),
            FORMAT=Format.of(weight.type),
        )

"""The loaded form of a draft head. The drafts of all sequences run on its device, and the host waits once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from longdraft.runtime.backends.backend import Backend, copy_rows
from longdraft.runtime.backends.batch_table import SpanFields
from longdraft.runtime.backends.compile_progress import showing_compilation
from longdraft.runtime.backends.ops import Batch, Ops
from longdraft.runtime.backends.sampling_rule import (
    DRAFT_HEADER_WORDS,
    DRAFT_LENGTH,
    DRAFT_LIMIT,
    DRAFT_LOWEST_CHANCE,
    DRAFT_WORDS,
)
from longdraft.runtime.backends.sizes import BatchShape
from longdraft.runtime.engine.model_runner import Blaming, row_count
from longdraft.runtime.engine.program import Program
from longdraft.runtime.engine.rows import Pick, Rows
from longdraft.runtime.engine.sampler import Sampler
from longdraft.runtime.engine.shortlist import Shortlist
from longdraft.runtime.engine.stage_loader import stage_loaders
from longdraft.runtime.engine.step_guard import StepGuard
from longdraft.runtime.models.heads.draft_head import DraftHead
from longdraft.runtime.models.loading import BatchKind, PlacedLayer
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan

if TYPE_CHECKING:
    from torch import Tensor


class HeadDraft(NamedTuple):
    """What one sequence asks of the head."""

    block: Rows  # it starts with the sequence's last token
    limit: int  # at least 1
    lowest_chance: float


class HeadRunner:
    def __init__(self, placed: ModelPlan, backends: Mapping[Device, Backend]) -> None:
        assert isinstance(placed.model, DraftHead)
        self.head = placed.model
        self.settings = settings = placed.settings
        with stage_loaders(placed, backends) as (loader,):
            steps = self.head.load(loader)
        backend, short = loader.backend, loader.short()
        self.state = loader.state
        self.sampler = Sampler(backend, settings, loader.batch(BatchKind.SCORED), self.head.architecture.logits(short))
        self._name = self.head.file.path.name
        self._backend = backend
        self._tables = loader.tables
        self._guard = StepGuard(self._name, backend, settings, self.head.architecture.vocabulary)
        self._received = self.head.received(loader)
        self._drafts = backend.mailbox(settings.slots, DRAFT_WORDS)
        self._last_rows: dict[int, int] = {}  # by slot: where its last row was in the latest `follow`

        sampler, drafts = self.sampler, self._drafts  # a captured step that held `self` would make a cycle

        def extend(ops: Ops, batch: Batch) -> None:
            ops.extend(batch, sampler.picks.tensor, steps.confidence, sampler.history, drafts.tensor)

        def programs(parts: Sequence[PlacedLayer], kind: BatchKind) -> dict[BatchShape, Program]:
            shapes = settings.shapes if kind == BatchKind.FED else settings.scored_shapes
            return {each: Program(parts, backend, self._tables.batch(kind, each), settings.graphs) for each in shapes}

        begin, link = steps.begin, steps.link
        self.shortlist = Shortlist.of(link[-1], sampler.logits, backend)
        if self.head.shift:  # its layers run for each guess
            link = [*short.rope_layers(), *link]
        else:
            begin = [*short.rope_layers(), *begin]
        with showing_compilation():
            self._follow = programs([*loader.rope_layers(), *steps.follow], BatchKind.FED)
            self._begin = programs(begin, BatchKind.BLOCK)
            self._link = programs([*link, sampler, extend], BatchKind.SCORED)
            self._short_link = {}
            if self.shortlist:
                self._short_link = programs([*link[:-1], self.shortlist.layer, sampler, extend], BatchKind.SCORED)
        kinds = self._follow, self._begin, self._link, self._short_link
        self.captures = sum(each.captures for kind in kinds for each in kind.values())

    def follow(self, step: Sequence[Rows], taps: Tensor | None, sources: Sequence[int]) -> None:
        """Take in accepted rows. A span's hidden states start at its source in `taps`. None stands for zeros."""
        shape = self._guard.shape_of(step, self.settings.shapes)
        tapped_rows = max(source + len(rows.ids) for rows, source in zip(step, sources, strict=True))
        with Blaming(self._name, self._backend, step):
            if taps is None:
                self._received[:tapped_rows].fill_(0)
            else:
                copy_rows(taps, self._received, tapped_rows)
            self._tables.map_pages(step)
            self._tables.send(BatchKind.FED, list(map(Rows.fields, step, sources)))
            self.sampler.prepare(step)
            self._follow[shape](row_count(step))
            self._backend.wait()
        ends = accumulate(len(rows.ids) for rows in step)
        self._last_rows = {rows.slot: end - 1 for rows, end in zip(step, ends, strict=True)}

    def draft(self, wanted: Sequence[HeadDraft]) -> list[list[Pick]]:
        """Guess what follows each sequence. All of them must have been in the latest `follow`."""
        groups: list[list[HeadDraft]] = [[]]
        rows = 0
        for each in sorted(wanted, key=lambda each: -each.limit):
            rows += len(each.block.ids)
            if rows > self.settings.scored_rows:
                groups.append([])
                rows = len(each.block.ids)
            groups[-1].append(each)
        by_slot: dict[int, list[Pick]] = {}
        for group in groups:
            by_slot.update(zip([each.block.slot for each in group], self._draft_group(group), strict=True))
        return [by_slot[each.block.slot] for each in wanted]

    def _draft_group(self, group: list[HeadDraft]) -> list[list[Pick]]:
        """Their blocks fit one step, and their limits fall."""
        blocks = [each.block for each in group]
        block_shape = self._guard.shape_of(blocks, self.settings.scored_shapes)
        link_shape = next(shape for shape in self._link if len(group) <= shape.width)
        words = self._drafts.host[: len(group)]
        words[:, :DRAFT_HEADER_WORDS] = 0
        words[:, DRAFT_LIMIT] = [each.limit for each in group]
        words.view(np.float32)[:, DRAFT_LOWEST_CHANCE] = [each.lowest_chance for each in group]
        with Blaming(self._name, self._backend, blocks):
            self._drafts.send(0, len(group))
            self._tables.map_pages(blocks)
            self._tables.send(BatchKind.BLOCK, [rows.fields(self._last_rows[rows.slot]) for rows in blocks])
            self._tables.send(BatchKind.SCORED, self._anchors(blocks))
            self.sampler.prepare(blocks)
            self._begin[block_shape](row_count(blocks))
            link = (self._short_link if self.shortlist and self.shortlist.is_in_use else self._link)[link_shape]
            for _ in range(group[0].limit):
                link(len(group))
            self._drafts.receive(len(group))
        tokens = words[:, DRAFT_HEADER_WORDS::2].tolist()
        chances = words.view(np.float32)[:, DRAFT_HEADER_WORDS + 1 :: 2].tolist()
        lengths = words[:, DRAFT_LENGTH].tolist()
        return [list(map(Pick, tokens[i][:length], chances[i])) for i, length in enumerate(lengths)]

    def _anchors(self, blocks: list[Rows]) -> list[SpanFields]:
        """The first row of each block. Its source is the row of the block that predicts the first guess."""
        first_rows = accumulate((len(rows.ids) for rows in blocks), initial=0)
        return [
            rows._replace(ids=rows.ids[:1]).fields(first_row + self.head.skipped)
            for rows, first_row in zip(blocks, first_rows, strict=False)
        ]

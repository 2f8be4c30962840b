"""One stage of a model, loaded: its layers, and its share of each captured step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from longdraft.runtime.backends.backend import Mailbox, copy_rows
from longdraft.runtime.backends.batch_table import SpanFields
from longdraft.runtime.backends.sizes import BatchShape
from longdraft.runtime.engine.checks import GuardError
from longdraft.runtime.engine.program import Program, Watch
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.engine.sampler import Sampler
from longdraft.runtime.engine.shortlist import Shortlist
from longdraft.runtime.engine.stage_loader import StageLoader
from longdraft.runtime.models.layers.basic import OnSomeRows
from longdraft.runtime.models.loading import BatchKind, OffloadedLayer
from longdraft.runtime.models.model import Model
from longdraft.runtime.models.ngram_table import NgramTable

if TYPE_CHECKING:
    from longdraft.runtime.backends.cuda.expert_offload import ExpertOffload


def _scored_spans(step: Sequence[Rows]) -> list[SpanFields]:
    """The source of a scored row is its place among all the step's rows."""
    spans: list[SpanFields] = []
    end_row = 0
    for slot, _, position, ids, scored, *_ in step:
        end_row += len(ids)
        if scored:
            first = position + len(ids) - scored
            spans.append((slot, first, ids[-scored:], first, first, end_row - scored))
    return spans


def _send_embeddings(table: NgramTable, mailbox: Mailbox, step: Sequence[Rows]) -> None:
    embeddings, end = mailbox.host.view(np.float32)[:, : table.columns], 0
    for rows in step:
        if len(rows.history) < rows.position:
            raise GuardError("the n-gram table", "earlier tokens up to position", rows.position, len(rows.history))
        earlier = rows.history[max(rows.position - table.order, 0) : rows.position]
        start, end = end, end + len(rows.ids)
        embeddings[start:end] = table.look_up(earlier, rows.ids)
    mailbox.send(0, end)


class LoadedStage:
    def __init__(self, model: Model, units: range, loader: StageLoader) -> None:
        self.backend = loader.backend
        self.state = loader.state
        self.sampler: Sampler | None = None
        self.programs: dict[BatchShape, Program] = {}
        self.shortlist: Shortlist | None = None
        self._shortlist_programs: dict[BatchShape, Program] = {}
        self.offload: ExpertOffload | None = None
        self._tables = loader.tables
        self._lookups = loader.lookups
        layers = model.parts(loader, units)
        self._parts = [*loader.rope_layers(), *layers]
        if model.layers in units:
            logits = model.architecture.logits(loader.short())
            self.sampler = Sampler(self.backend, loader.settings, loader.batch(BatchKind.SCORED), logits)
            self._parts.append(self.sampler)
        # How many of a sequence's earlier tokens a step reads.
        self.lookback = max((table.order for table, _ in self._lookups), default=0)
        self.taken = model.carried(loader, units.start)
        self.handed_on = model.carried(loader, units.stop)

    def prepare(self, shape: BatchShape, graphs: bool, watch: Watch | None) -> None:
        batch = self._tables.batch(BatchKind.FED, shape)
        self.programs[shape] = Program(self._parts, self.backend, batch, graphs, watch, self.offload)

    def prepare_streaming(self, shape: BatchShape, least_rows: int | None) -> None:
        """`shape` is the widest step's."""
        if self.offload and self.offload.streams and not shape.is_decode:
            host_batch = next(part.batch for part in self._parts if isinstance(part, OffloadedLayer))
            self.offload.prepare_streaming(self._tables.batch(BatchKind.FED, shape), host_batch, least_rows)

    def prepare_shortlist(self, graphs: bool) -> None:
        """For the last stage of a draft model. Each step is captured again, with the reduced output matrix."""
        *body, head, sampler = self._parts
        assert isinstance(head, OnSomeRows) and self.sampler
        self.shortlist = Shortlist.of(head.layers[-1], self.sampler.logits, self.backend)
        if self.shortlist:
            parts = [*body, replace(head, layers=[*head.layers[:-1], self.shortlist.layer]), sampler]
            for shape in self.programs:
                batch = self._tables.batch(BatchKind.FED, shape)
                self._shortlist_programs[shape] = Program(parts, self.backend, batch, graphs)

    def take_over(self, previous: LoadedStage, row_count: int) -> None:
        for source, target in zip(previous.handed_on, self.taken, strict=True):
            copy_rows(source, target, row_count)

    def launch(self, step: Sequence[Rows], shape: BatchShape, row_count: int) -> None:
        self._tables.map_pages(step)
        self._tables.send(BatchKind.FED, [rows.fields() for rows in step])
        for table, mailbox in self._lookups:
            _send_embeddings(table, mailbox, step)
        if self.sampler:
            self._tables.send(BatchKind.SCORED, _scored_spans(step))
            self.sampler.prepare(step)
        programs = self._shortlist_programs if self.shortlist and self.shortlist.is_in_use else self.programs
        programs[shape](row_count)
        if self.offload and self.offload.cache.choice.slots and shape.is_decode:
            self.offload.cache.after_step()

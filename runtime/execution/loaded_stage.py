"""One stage of a model, loaded: its layers, and its share of each captured step."""

from collections.abc import Sequence
from typing import NamedTuple

from runtime.backends.backend import copy_rows
from runtime.execution.program import Program, Watch
from runtime.execution.sampler import RowFilters, Sampler
from runtime.execution.stage_loader import StageLoader
from runtime.models.loading import BatchKind
from runtime.models.model import Model


class Rows(NamedTuple):
    """What one step feeds."""

    position: int
    ids: Sequence[int]
    scored: int  # how many of the last rows get a pick
    state_at: int  # where recurrent state stands before the step
    state_until: int  # and after it. Later rows can still be taken back.
    filters: RowFilters | None = None

    @classmethod
    def committed(cls, position: int, ids: Sequence[int], scored: int) -> "Rows":
        """Rows that will not be taken back, after others of the kind."""
        return cls(position, ids, scored, position, position + len(ids))

    @property
    def end(self) -> int:
        return self.position + len(self.ids)


class LoadedStage:
    def __init__(self, model: Model, units: range, loader: StageLoader) -> None:
        self.loader, self.backend, self.sampler = loader, loader.backend, None
        layers = [part for unit in units for part in model.parts(loader, unit)]
        self._parts = [*loader.rope_layers(), *layers]
        if model.layers in units:
            self.sampler = Sampler(loader, loader.batch(BatchKind.SCORED), model.architecture.logits(loader.short()))
            self._parts.append(self.sampler)
        self._taken, self.handed_on = model.carried(loader, units.start), model.carried(loader, units.stop)
        self.programs: dict[int, Program] = {}

    def prepare(self, width: int, graphs: bool, watch: Watch | None) -> None:
        self.programs[width] = Program(
            self._parts, self.backend, self.loader.batch(BatchKind.FED, width), graphs, watch
        )

    def take_over(self, previous: "LoadedStage", rows: Rows) -> None:
        for source, target in zip(previous.handed_on, self._taken, strict=True):
            copy_rows(source, target, len(rows.ids))

    def launch(self, rows: Rows, width: int) -> None:
        self.loader.send_tokens(rows.position, rows.ids)
        batches = self.loader.batches
        batches.host[BatchKind.FED] = rows.position, len(rows.ids), rows.state_at, rows.state_until
        batches.host[BatchKind.SCORED, :2] = rows.end - rows.scored, rows.scored
        batches.send()
        if self.sampler and rows.filters:
            self.sampler.steer(rows.filters)
        self.programs[width](len(rows.ids))

"""An engine owns a model's weights, its caches and its captured steps."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import numpy as np

from runtime.backends.backend import Backend
from runtime.backends.compile_progress import showing_compilation
from runtime.backends.sampling_rule import NOT_FINITE
from runtime.backends.sizes import MAX_SCORED_ROWS
from runtime.errors import RunFailure
from runtime.execution.checks import GuardError, NotFinite
from runtime.execution.devices import Device
from runtime.execution.loaded_stage import LoadedStage, Rows
from runtime.execution.plan import ModelPlan
from runtime.execution.program import Watch
from runtime.execution.stage_loader import stage_loaders


class Pick(NamedTuple):
    token: int
    probability: float


def _place(name: str, backend: Backend, position: int) -> str:
    return f"the step of {name} at position {position} on {backend.device}"


@contextmanager
def blaming(name: str, backend: Backend, position: int, rows: int) -> Iterator[None]:
    try:
        yield
    except (RunFailure, RuntimeError) as error:
        state = f"{rows} rows{backend.condition()}"
        raise RunFailure(f"{_place(name, backend, position)} failed, with {state}: {error}") from error


class Engine:
    """Runs steps. Everything is allocated, compiled and captured here in the constructor, and never again."""

    def __init__(self, placed: ModelPlan, backends: Mapping[Device, Backend], watch: Watch | None = None) -> None:
        model, settings = placed.model, placed.settings
        self.name, self.vocabulary = model.file.path.name, model.architecture.vocabulary
        self.context, self.chunk, self._widths = settings.context, settings.prompt_rows, settings.widths
        with stage_loaders(placed, backends) as loaders:
            self.stages = [LoadedStage(model, s.units, each) for s, each in zip(placed.stages, loaders, strict=True)]
        assert self.stages[-1].sampler
        self.sampler = self.stages[-1].sampler
        self.taps = self.stages[-1].handed_on[-1]  # of the `last` step, if the model is tapped
        self.last: Rows | None = None
        self.is_recurrent = any(loader.memories for loader in loaders)
        self._backends = [backends[device] for device in placed.devices]
        self.backend_names = "+".join(sorted({backend.name for backend in self._backends}))
        with showing_compilation():
            for stage in self.stages:
                for width in self._widths:
                    stage.prepare(width, settings.graphs, watch)
        self.captures = sum(program.captures for stage in self.stages for program in stage.programs.values())
        self.replays = 0

    def set_sampling(self, settings: np.void) -> None:
        self.sampler.set(settings)

    @contextmanager
    def aborting_when(self, condition: Callable[[], bool]) -> Iterator[None]:
        """Within this block, a step on the CPU raises `StepAborted` as soon as `condition` holds."""
        for backend in self._backends:
            backend.abort_steps_when(condition)
        try:
            yield
        finally:
            for backend in self._backends:
                backend.abort_steps_when(None)

    def step(self, rows: Rows) -> list[Pick]:
        """Pick the token that follows each scored row.

        The picks stop short of a row whose logits are not finite. That is a fault only if it is the first: a later
        row follows a draft that may be rejected.
        """
        ((_, picks),) = self.run([rows])
        return picks

    def run(self, steps: list[Rows]) -> Iterator[tuple[Rows, list[Pick]]]:
        """A pipeline: in each round every stage takes the step that the one before it has just done."""
        widths, stages = [self._guard(rows) for rows in steps], self.stages
        for round_number in range(len(steps) + len(stages) - 1):
            busy = [(i, round_number - i) for i in range(len(stages)) if 0 <= round_number - i < len(steps)]
            for i, step in (pair for pair in reversed(busy) if pair[0]):
                with self._blaming(stages[i], steps[step]):
                    stages[i].take_over(stages[i - 1], steps[step])
            # Cards start first, so that they work while this thread runs the CPU's stages.
            for i, step in sorted(busy, key=lambda pair: not stages[pair[0]].backend.works_alone):
                with self._blaming(stages[i], steps[step]):
                    stages[i].launch(steps[step], widths[step])
            for i, step in busy if len(steps) > 1 else ():  # the next round rewrites what the launches read
                with self._blaming(stages[i], steps[step]):
                    stages[i].backend.wait()
            if (done := round_number - len(stages) + 1) >= 0:
                yield steps[done], self._collect(steps[done])

    def _blaming(self, stage: LoadedStage, rows: Rows) -> AbstractContextManager[None]:
        return blaming(self.name, stage.backend, rows.position, len(rows.ids))

    def _collect(self, rows: Rows) -> list[Pick]:
        picks = self.sampler.picks
        with self._blaming(self.stages[-1], rows):
            picks.receive()
        self.last, self.replays = rows, self.replays + bool(self.captures)
        tokens, probabilities = picks.host[: rows.scored, 0].tolist(), picks.host.view(np.float32)[:, 1].tolist()
        if NOT_FINITE in tokens:
            tokens = tokens[: tokens.index(NOT_FINITE)]
            if not tokens:
                place = f"sample (output), {_place(self.name, self.stages[-1].backend, rows.end - rows.scored)}"
                got = "NaN or infinity. The file may be damaged: download it again"
                raise NotFinite(place, "logits", "that are finite", got)
        return list(map(Pick, tokens, probabilities))

    def _guard(self, rows: Rows) -> int:
        """Return the captured width that holds the step."""
        count, widest = len(rows.ids), self._widths[-1]

        def refuse(subject: str, expected: int, got: object) -> GuardError:
            return GuardError(_place(self.name, self.stages[0].backend, rows.position), subject, expected, got)

        if not 0 < count <= widest:
            raise refuse("a captured width, from 1 to", widest, count)
        if not 0 <= rows.scored <= min(count, MAX_SCORED_ROWS):
            raise refuse("scored rows up to", min(count, MAX_SCORED_ROWS), rows.scored)
        if rows.position < 0 or rows.end > self.context:
            raise refuse("rows within a cache of", self.context, f"rows up to {rows.end}")
        waiting = rows.position - rows.state_at, rows.end - rows.state_until
        if not 0 <= min(waiting) <= max(waiting) <= MAX_SCORED_ROWS or not 0 <= rows.state_at <= rows.state_until:
            raise refuse("rows past the recurrent state from 0 to", MAX_SCORED_ROWS, "{} and then {}".format(*waiting))
        if min(rows.ids) < 0 or max(rows.ids) >= self.vocabulary:
            stray = next(token for token in rows.ids if not 0 <= token < self.vocabulary)
            raise refuse("token ids from 0 to", self.vocabulary - 1, stray)
        return MAX_SCORED_ROWS if count <= MAX_SCORED_ROWS else widest

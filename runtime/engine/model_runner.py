"""A runner owns a model's weights, its caches and its captured steps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import TracebackType

import numpy as np

from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.backends.compile_progress import showing_compilation
from longdraft.runtime.backends.sampling_rule import NOT_FINITE
from longdraft.runtime.backends.sizes import BatchShape
from longdraft.runtime.engine.checks import NotFinite
from longdraft.runtime.engine.loaded_stage import LoadedStage
from longdraft.runtime.engine.program import Watch
from longdraft.runtime.engine.rows import Outcome, Pick, Rows
from longdraft.runtime.engine.stage_loader import stage_loaders
from longdraft.runtime.engine.stage_state import StageState
from longdraft.runtime.engine.state_store import StateStore
from longdraft.runtime.engine.step_guard import StepGuard, step_place
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan


def row_count(step: Sequence[Rows]) -> int:
    return sum([len(rows.ids) for rows in step])


class Blaming:
    """Within this block, a device's error gains the model, the position and the size of the step."""

    def __init__(self, name: str, backend: Backend, step: Sequence[Rows]) -> None:
        self._name = name
        self._backend = backend
        self._step = step

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, RunFailure | RuntimeError):
            place = step_place(self._name, self._backend, self._step[0].position)
            sequences = f" of {len(self._step)} sequences" if len(self._step) > 1 else ""
            state = f"{row_count(self._step)} rows{sequences}{self._backend.condition()}"
            raise RunFailure(f"{place} failed, with {state}: {error}") from error


def load_stages(placed: ModelPlan, backends: Mapping[Device, Backend], watch: Watch | None = None) -> list[LoadedStage]:
    """With all their steps captured."""
    with stage_loaders(placed, backends) as loaders:
        stages = [LoadedStage(placed.model, s.units, each) for s, each in zip(placed.stages, loaders, strict=True)]
    with showing_compilation():
        for stage, planned, loader in zip(stages, placed.stages, loaders, strict=True):
            stage.offload = loader.expert_offload(planned.streams_experts)
            for shape in placed.settings.shapes:
                stage.prepare(shape, placed.settings.graphs, watch)
            stage.prepare_streaming(placed.settings.shapes[-1], placed.settings.least_streamed_rows)
    return stages


def launch_in_order(name: str, stages: Sequence[LoadedStage], step: Sequence[Rows], shape: BatchShape) -> None:
    count, previous = row_count(step), None
    for stage in stages:
        with Blaming(name, stage.backend, step):
            if previous:
                stage.take_over(previous, count)
            stage.launch(step, shape, count)
        previous = stage


class ModelRunner:
    """Runs steps. Everything is allocated, compiled and captured here in the constructor, and never again."""

    def __init__(self, placed: ModelPlan, backends: Mapping[Device, Backend], watch: Watch | None = None) -> None:
        model, settings = placed.model, placed.settings
        self.name = model.file.path.name
        self.vocabulary = model.architecture.vocabulary
        self.settings = settings
        self.context = settings.context
        self.chunk = settings.prompt_rows
        self.stages = load_stages(placed, backends, watch)
        self.stage_count = len(self.stages)  # of the whole model
        self.streams_experts = any(stage.streams_experts for stage in placed.stages)
        assert self.stages[-1].sampler
        self.sampler = self.stages[-1].sampler
        self.taps = self.stages[-1].handed_on[-1]  # of the last step's rows, if the model is tapped
        self.states = [stage.state for stage in self.stages]
        self._backends = [backends[device] for device in placed.devices]
        self.backend_names = "+".join(sorted({backend.name for backend in self._backends}))
        self._guard = StepGuard(self.name, self.stages[0].backend, settings, self.vocabulary)
        self.captures = sum(program.captures for stage in self.stages for program in stage.programs.values())

    def take_expert_counts(self) -> tuple[int, int]:
        """The hits and the look-ups since the last call, in the caches of this host's cards."""
        hits = lookups = 0
        for stage in self.stages:
            if stage.offload:
                choice = stage.offload.cache.choice
                hits, lookups = hits + choice.hits, lookups + choice.lookups
                choice.hits = choice.lookups = 0
        return hits, lookups

    def state_store(self, head: StageState | None = None) -> StateStore:
        """`head` is the state of a draft head, which shares the model's slots and pages."""
        return StateStore(self.states, head)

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

    def step(self, step: Sequence[Rows]) -> list[Outcome]:
        """Pick the token that follows each scored row."""
        launch_in_order(self.name, self.stages, step, self._guard.shape_of(step, self.settings.shapes))
        return self._collect(step)

    def step_alone(self, rows: Rows) -> list[Pick]:
        """For a caller with one sequence, to whom logits that are not finite are an error."""
        (outcome,) = self.step([rows])
        self.check_finite(rows, outcome)
        return outcome.picks

    def pipeline(self, steps: Sequence[Sequence[Rows]]) -> Iterator[list[Outcome]]:
        """As `step` for each. In each round, every stage takes the step that the stage before it has just done."""
        shapes, stages = [self._guard.shape_of(step, self.settings.shapes) for step in steps], self.stages
        for round_number in range(len(steps) + len(stages) - 1):
            busy = [(i, round_number - i) for i in range(len(stages)) if 0 <= round_number - i < len(steps)]
            for i, number in reversed(busy):
                if i > 0:
                    with Blaming(self.name, stages[i].backend, steps[number]):
                        stages[i].take_over(stages[i - 1], row_count(steps[number]))
            # Cards start first, so that they work while this thread runs the CPU's stages.
            for i, number in sorted(busy, key=lambda pair: not stages[pair[0]].backend.works_alone):
                with Blaming(self.name, stages[i].backend, steps[number]):
                    stages[i].launch(steps[number], shapes[number], row_count(steps[number]))
            for i, number in busy:  # the next round rewrites what the launches read
                with Blaming(self.name, stages[i].backend, steps[number]):
                    stages[i].backend.wait()
            if (done := round_number - len(stages) + 1) >= 0:
                yield self._collect(steps[done])

    def check_finite(self, rows: Rows, outcome: Outcome) -> None:
        """Only the first scored row must have a pick. A later one follows a guess that may be rejected."""
        if rows.scored and not outcome.picks:
            for backend in self._backends:
                backend.check_weights(are_suspect=True)
            place = step_place(self.name, self.stages[-1].backend, rows.end - rows.scored)
            got = "NaN or infinity. The file may be damaged: download it again"
            raise NotFinite(f"sample (output), {place}", "logits", "that are finite", got)

    def _collect(self, step: Sequence[Rows]) -> list[Outcome]:
        for backend in self._backends:
            backend.check_weights()
        mailbox = self.sampler.picks
        with Blaming(self.name, self.stages[-1].backend, step):
            mailbox.receive()
        words = mailbox.host[: sum([rows.scored for rows in step])]
        tokens = words[:, 0].tolist()
        picks = list(map(Pick, tokens, words.view(np.float32)[:, 1].tolist()))
        outcomes = []
        first_row = first_scored = 0
        for rows in step:
            own = tokens[first_scored : first_scored + rows.scored]
            finite = own.index(NOT_FINITE) if NOT_FINITE in own else rows.scored
            outcomes.append(Outcome(picks[first_scored : first_scored + finite], first_row, first_scored))
            first_row += len(rows.ids)
            first_scored += rows.scored
        return outcomes

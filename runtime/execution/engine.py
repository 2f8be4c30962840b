"""An engine owns a model's weights, its caches and its captured steps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np

from gguf_loader.progress import progress_bar
from runtime.backends.backend import Backend
from runtime.backends.compile_progress import showing_compilation
from runtime.backends.sampling_rule import NOT_FINITE, SETTINGS
from runtime.backends.sizes import MAX_SCORED_ROWS
from runtime.errors import RunFailure
from runtime.execution.devices import Device
from runtime.execution.guards import GuardError
from runtime.execution.plan import Placed
from runtime.execution.segment import Rows, Segment
from runtime.models.loading import DeviceLoader


class Pick(NamedTuple):
    token: int
    probability: float


def _load(placed: Placed, backends: Mapping[Device, Backend]) -> list[Segment]:
    model = placed.model
    size = sum(tensor.nbytes for tensor in model.tensors(model.all_units))
    with progress_bar(f"loading {model.file.path.name}", size, "B") as bar, ExitStack() as loading:
        loaders = {device: DeviceLoader(model.file, backend, bar.update) for device, backend in backends.items()}
        for backend in backends.values():
            loading.enter_context(backend.loading())
        return [
            Segment(model.wiring, stage.units, loaders[stage.device], backends[stage.device], placed.settings)
            for stage in placed.stages
        ]


class Engine:
    """Runs steps. Everything is allocated, compiled and captured here in the constructor, and never again."""

    def __init__(self, placed: Placed, backends: Mapping[Device, Backend]) -> None:
        settings = placed.settings
        self.name, self.vocabulary = placed.model.file.path.name, placed.model.wiring.vocabulary
        self.context, self._widths = settings.context, settings.widths
        self._chunk = min(settings.chunk, settings.context)
        self.segments = _load(placed, backends)
        assert self.segments[-1].scorer
        self._scorer = self.segments[-1].scorer
        self.backend_names = "+".join(sorted({segment.backend.name for segment in self.segments}))
        capture = settings.graphs and all(segment.backend.captures for segment in self.segments)
        with showing_compilation():
            for segment in self.segments:
                for width in self._widths:
                    segment.prepare(width, capture)
        self.captures, self.replays = capture * len(self._widths) * len(self.segments), 0

    def set_sampling(self, settings: np.void) -> None:
        self._scorer.sampling.host.view(SETTINGS)[0] = settings
        self._scorer.sampling.send()

    def step(self, position: int, ids: Sequence[int], scored: int) -> list[Pick]:
        """Feed `ids` from `position` on, and pick the token that follows each of the last `scored` of them.

        The picks stop short of a row whose logits are not finite. That is a fault only if it is the first: a later
        row follows a draft that may be rejected.
        """
        ((_, picks),) = self._run([Rows(position, ids, scored)])
        return picks

    def read(self, position: int, ids: Sequence[int]) -> Iterator[tuple[int, list[Pick]]]:
        """Feed any number of ids. Yield where each chunk ends as it is done, with a pick for the very last row."""
        starts = range(0, len(ids), self._chunk)
        return self._run([Rows(position + i, ids[i : i + self._chunk], int(i == starts[-1])) for i in starts])

    def _run(self, steps: list[Rows]) -> Iterator[tuple[int, list[Pick]]]:
        """A pipeline: in each round every segment takes the step that the one before it has just done."""
        widths = [self._guard(rows) for rows in steps]
        for round_number in range(len(steps) + len(self.segments) - 1):
            busy = [(i, round_number - i) for i in range(len(self.segments)) if 0 <= round_number - i < len(steps)]
            for i, step in reversed(busy):
                if i:
                    with self._blaming(self.segments[i], steps[step]):
                        self.segments[i].take_over(self.segments[i - 1], steps[step])
            # Cards start first, so that they work while this thread runs the CPU's segments.
            for i, step in sorted(busy, key=lambda pair: not self.segments[pair[0]].backend.works_alone):
                with self._blaming(self.segments[i], steps[step]):
                    self.segments[i].launch(steps[step], widths[step])
            for i, step in busy if len(steps) > 1 else ():  # the next round rewrites what the launches read
                with self._blaming(self.segments[i], steps[step]):
                    self.segments[i].backend.wait()
            if (done := round_number - len(self.segments) + 1) >= 0:
                yield steps[done].end, self._collect(steps[done])

    @contextmanager
    def _blaming(self, segment: Segment, rows: Rows) -> Iterator[None]:
        try:
            yield
        except (RunFailure, RuntimeError) as error:
            state = f"{len(rows.ids)} rows{segment.backend.condition()}"
            raise RunFailure(f"{self._place(segment, rows.position)} failed, with {state}: {error}") from error

    def _collect(self, rows: Rows) -> list[Pick]:
        picks = self._scorer.picks
        with self._blaming(self.segments[-1], rows):
            picks.receive()
        self.replays += bool(self.captures)
        tokens, probabilities = picks.host[: rows.scored, 0].tolist(), picks.host.view(np.float32)[:, 1].tolist()
        if NOT_FINITE in tokens:
            tokens = tokens[: tokens.index(NOT_FINITE)]
            if not tokens:
                place = f"sample (output), {self._place(self.segments[-1], rows.end - rows.scored)}"
                got = "NaN or infinity. The file may be damaged: download it again"
                raise GuardError(place, "logits", "that are finite", got)
        return list(map(Pick, tokens, probabilities))

    def _guard(self, rows: Rows) -> int:
        """Return the captured width that holds the step."""
        count, widest = len(rows.ids), self._widths[-1]

        def refuse(subject: str, expected: int, got: object) -> GuardError:
            return GuardError(self._place(self.segments[0], rows.position), subject, expected, got)

        if not 0 < count <= widest:
            raise refuse("a captured width, from 1 to", widest, count)
        if not 0 <= rows.scored <= min(count, MAX_SCORED_ROWS):
            raise refuse("scored rows up to", min(count, MAX_SCORED_ROWS), rows.scored)
        if rows.position < 0 or rows.end > self.context:
            raise refuse("rows within a cache of", self.context, f"rows up to {rows.end}")
        if min(rows.ids) < 0 or max(rows.ids) >= self.vocabulary:
            stray = next(token for token in rows.ids if not 0 <= token < self.vocabulary)
            raise refuse("token ids from 0 to", self.vocabulary - 1, stray)
        return MAX_SCORED_ROWS if count <= MAX_SCORED_ROWS else widest

    def _place(self, segment: Segment, position: int) -> str:
        return f"the step of {self.name} at position {position} on {segment.backend.device}"

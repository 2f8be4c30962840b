"""Checks a step's rows on the host. Kernels follow slots, pages and positions unchecked."""

from collections.abc import Sequence

from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS, PAGE, BatchShape
from longdraft.runtime.engine.checks import GuardError
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.planning.settings import EngineSettings


def step_place(name: str, backend: Backend, position: int) -> str:
    return f"the step of {name} at position {position} on {backend.device}"


class StepGuard:
    def __init__(self, name: str, backend: Backend, settings: EngineSettings, vocabulary: int) -> None:
        self._name = name
        self._backend = backend
        self._settings = settings
        self._vocabulary = vocabulary

    def shape_of(self, step: Sequence[Rows], shapes: Sequence[BatchShape]) -> BatchShape:
        """Check the step, and return the narrowest of the captured shapes that holds it."""
        count = sum([len(rows.ids) for rows in step])
        if count > shapes[-1].width:
            raise self._refusal(step[0], "a captured width, from 1 to", shapes[-1].width, count)
        scored = sum([rows.scored for rows in step])
        if scored > self._settings.scored_rows:
            raise self._refusal(step[0], "scored rows up to", self._settings.scored_rows, scored)
        slots = [rows.slot for rows in step]
        if len(set(slots)) < len(slots) or min(slots) < 0 or max(slots) >= self._settings.slots:
            raise self._refusal(step[0], "distinct slots below", self._settings.slots, slots)
        for rows in step:
            self._check_span(rows, shapes[-1].width)
        return next(shape for shape in shapes if count <= shape.width)

    def _check_span(self, rows: Rows, widest: int) -> None:
        _, pages, position, ids, scored, state_at, state_until, *_ = rows
        count = len(ids)
        end = position + count
        if not count:
            raise self._refusal(rows, "a captured width, from 1 to", widest, count)
        if not 0 <= scored <= count or scored > MAX_SPAN_ROWS:
            raise self._refusal(rows, "scored rows up to", min(count, MAX_SPAN_ROWS), scored)
        if position < 0 or end > self._settings.context:
            raise self._refusal(rows, "rows within a cache of", self._settings.context, f"rows up to {end}")
        if end > len(pages) * PAGE:
            raise self._refusal(rows, "pages for positions up to", end, f"{len(pages)} pages")
        before, after = position - state_at, end - state_until
        if not (0 <= before <= MAX_SPAN_ROWS and 0 <= after <= MAX_SPAN_ROWS and 0 <= state_at <= state_until):
            subject = "rows past the recurrent state from 0 to"
            raise self._refusal(rows, subject, MAX_SPAN_ROWS, f"{before} and then {after}")
        if min(ids) < 0 or max(ids) >= self._vocabulary:
            stray = next(token for token in ids if not 0 <= token < self._vocabulary)
            raise self._refusal(rows, "token ids from 0 to", self._vocabulary - 1, stray)

    def _refusal(self, rows: Rows, subject: str, expected: int, got: object) -> GuardError:
        return GuardError(step_place(self._name, self._backend, rows.position), subject, expected, got)

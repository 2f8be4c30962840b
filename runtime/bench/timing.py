"""Times an engine's steps, and the memory that they read."""

import random
import time
import timeit

from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.sampling import Sampling

_PROBE_BYTES, _PROBE_ROW = 1 << 30, 1 << 20  # well above any cache


class StepTimer:
    """It feeds random ids, at any position that it has filled. The text makes no sense, but the cost is real."""

    def __init__(self, engine: ModelRunner) -> None:
        self._engine, self._random, self._filled = engine, random.Random(0), 0

    def _rows(self, position: int, count: int, scored: int) -> Rows:
        ids = self._random.choices(range(self._engine.vocabulary), k=count)
        return Rows.committed(position, ids, scored, history=range(position))

    def reading(self, count: int, start: int = 0) -> float:
        """Seconds for a prompt."""
        engine, stops = self._engine, [*range(start, count, self._engine.chunk), count]
        steps = [[self._rows(a, b - a, int(b == count))] for a, b in zip(stops, stops[1:], strict=False)]
        engine.sampler.set(0, Sampling(0).packed(engine.vocabulary))
        began, self._filled = time.perf_counter(), max(self._filled, count)
        list(engine.pipeline(steps))
        return time.perf_counter() - began

    def stepping(self, depth: int, rows: int, steps: int) -> float:
        """Seconds for a step that scores so many rows and keeps the first."""
        if self._filled < depth:
            self.reading(depth, self._filled)
        began = time.perf_counter()
        for position in range(depth, depth + steps):
            self._engine.step_alone(self._rows(position, rows, rows)._replace(state_until=position + 1))
        return (time.perf_counter() - began) / steps


class ReadTimer:
    """Times a loop that only reads."""

    def __init__(self, backend: Backend, room: int) -> None:
        rows = max(min(_PROBE_BYTES, room // 2) // _PROBE_ROW, 16)
        self._backend, self._numbers = backend, backend.zeros(rows, _PROBE_ROW // 4).fill_(1)

    def seconds_for(self, nbytes: int) -> float:
        best = min(timeit.repeat(lambda: self._backend.read_through(self._numbers), number=1, repeat=5))
        return best * nbytes / self._numbers.nbytes

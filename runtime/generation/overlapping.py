"""A scheduler for a model that is split over hosts. It keeps one step in flight for each rank, so that all stay busy.

The running requests are shared among those steps. A request is in at most one of them.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from longdraft.runtime.backends.sizes import ceil_div
from longdraft.runtime.engine.rows import Outcome, Rows
from longdraft.runtime.generation.events import StopReason
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import ScheduledRows, Scheduler


class Pipeline(Protocol):
    rank_count: int

    def start(self, step: Sequence[Rows]) -> int: ...

    def finish(self, number: int, step: Sequence[Rows]) -> list[Outcome]: ...


class _Started(NamedTuple):
    number: int
    work: list[ScheduledRows]
    time: float


class OverlappingScheduler(Scheduler):
    def __init__(self, runner: Any, *others: Any) -> None:
        """`runner` is both a `ModelRunner` and a `Pipeline`. The rest is as for a `Scheduler`."""
        super().__init__(runner, *others)
        self._ranks: Pipeline = runner
        self._in_flight = deque[_Started]()
        self._busy = set[RequestState]()  # the requests of those steps
        self._cancels_due = dict[int, StopReason]()  # of busy requests
        self._last_stepped = set[RequestState]()
        self._last_finish = 0.0

    def cancel(self, request_id: int, reason: StopReason = "interrupt") -> None:
        if any(self._ids[request] == request_id for request in self._busy):
            self._cancels_due[request_id] = reason
        else:
            super().cancel(request_id, reason)

    def _can_preempt(self, request: RequestState) -> bool:
        return request not in self._busy

    def _draft_limit(self, request: RequestState) -> int:
        """A draft head has the hidden states of the last step only."""
        model = self._drafters.model
        if model and not model.can_catch_up and request not in self._last_stepped:
            return 0
        return super()._draft_limit(request)

    def _run_step(self) -> None:
        if not self._in_flight and len(self._running) == 1:  # its prompt's chunks can overlap with each other
            super()._run_step()
            return
        while len(self._in_flight) < self._ranks.rank_count and self._start_step():
            pass
        if self._in_flight:
            self._finish_step(self._in_flight.popleft())

    def _next_requests(self) -> list[RequestState]:
        """One step's share of the decoding requests, and of those that read their prompts."""
        chosen = []
        for needs_prefill in (False, True):
            alike = [request for request in self._running if request.needs_prefill == needs_prefill]
            idle = [request for request in alike if request not in self._busy]
            chosen += idle[: ceil_div(len(alike), self._ranks.rank_count)]
        return chosen

    def _start_step(self) -> bool:
        work, start = self._fill_step(self._next_requests())
        if not work:
            return False
        for request, *_ in work:
            self._busy.add(request)
            request.sequence.is_torn = True  # the other ranks' state is now ahead of ours, so nobody may copy it
        self._in_flight.append(_Started(self._ranks.start([each.rows for each in work]), work, start))
        return True

    def _finish_step(self, started: _Started) -> None:
        outcomes = self._ranks.finish(started.number, [each.rows for each in started.work])
        for request, *_ in started.work:
            self._busy.remove(request)
            request.sequence.is_torn = False
        # The tuner needs the step's cost, which is the time that it added to the steps before it.
        self._conclude(started.work, outcomes, started.time, max(started.time, self._last_finish))
        self._last_finish = time.perf_counter()
        cancels, self._cancels_due = self._cancels_due, {}
        for request_id, reason in cancels.items():
            self.cancel(request_id, reason)

    def _conclude(self, work: list[ScheduledRows], outcomes: list[Outcome], start: float, launch: float) -> None:
        self._last_stepped = {each.request for each in work}
        super()._conclude(work, outcomes, start, launch)

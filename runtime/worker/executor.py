"""Sees jobs through. When a worker fails, a fresh one takes over every open request at its last token."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from socket import socket
from typing import TypeVar, cast

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note
from longdraft.runtime.errors import REQUEST_ERRORS, RanksLost, RunFailure
from longdraft.runtime.generation.events import (
    Event,
    Failed,
    Finished,
    NewSegment,
    Note,
    Opened,
    Report,
    StopReason,
    Token,
    Usage,
)
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.machines import probe_here
from longdraft.runtime.request import ThinkingBudget
from longdraft.runtime.worker import recovery
from longdraft.runtime.worker.job import Job, Setup
from longdraft.runtime.worker.protocol import (
    AnswerNow,
    Applied,
    Apply,
    Cancel,
    FromWorker,
    Load,
    Reports,
    Submit,
    ToWorker,
)
from longdraft.runtime.worker.recovery import TAKEOVERS, WITHOUT_DRAFTS, WITHOUT_GRAPHS, OpenRequest
from longdraft.runtime.worker.transport import LocalWorker, RemoteWorker, Worker

T = TypeVar("T")

_PROBE_SECONDS = 600


def _silence_limit(setup: Setup, level: int) -> float:
    """Seconds. It grows with each failure, so that a machine which is only slow still finishes the run."""
    return setup.longest_step_seconds * 4**level


class Executor:
    """The main process's client of the worker, as vLLM's EngineCoreClient is."""

    def __init__(
        self, recovers: bool, on_opened: Callable[[Opened], None] = lambda _: None, patience: float | None = None
    ) -> None:
        """With `patience`, the worker is a process of its own even if it is not replaced, and may be silent so long."""
        self.recovers = recovers
        self.was_interrupted = False
        self.usage = Usage()
        self.cannot_load = False  # whether the last load failed, with nothing left to try
        self.may_start_a_worker = True  # another thread clears this before it closes the executor for good
        self._on_opened = on_opened
        self._patience = patience
        self._worker: Worker | None = None
        self._is_loaded = self._writes_to_disk = False
        self._request_ids = itertools.count()
        self._open: dict[int, OpenRequest] = {}
        self._notes: list[Report] = []
        self._level = 0  # how many failures have led to the worker's settings
        self._backoff = recovery.Backoff()

    @property
    def has_open_requests(self) -> bool:
        return bool(self._open)

    @property
    def fallback_level(self) -> int:
        """0 with the first settings, 1 without graphs, and 2 without drafts too."""
        return max(self._level - WITHOUT_GRAPHS + 1, 0)

    def probe(self, wanted: set[int] | None) -> tuple[tuple[Device, ...], list[str]]:
        """Opening a card takes some of its memory, so only the process that will use it does so."""
        return self.apply(probe_here, wanted, silence_limit=_PROBE_SECONDS)

    def apply(self, function: Callable[..., T], *arguments: object, silence_limit: float = math.inf) -> T:
        """Call a function in the worker. No request may be open."""
        self._send(Apply(function, arguments))
        answer = self._receive(silence_limit)
        assert isinstance(answer, Applied)
        return cast(T, answer.result)

    def load(self, setup: Setup) -> None:
        if not self._is_loaded:
            limit = _silence_limit(setup, self._level)
            self._send(Load(recovery.safer(setup, self._level)))
            while isinstance(answer := self._receive(limit), Opened):
                self._on_opened(answer)
            self._is_loaded, self.cannot_load = True, False
            self._writes_to_disk = setup.disk_cache is not None

    def keep_loaded(self, setup: Setup) -> None:
        """For a caller that has no open request. Replace a dead worker, or one whose fallback is no longer needed."""
        self._retry_first_settings()
        level = self._level
        if self._worker and not self._worker.is_alive:
            self.close()
        while not self._is_loaded:
            self._level = level
            try:
                self.load(setup)
            except (BadInput, RunFailure) as error:
                if isinstance(error, REQUEST_ERRORS) or level == WITHOUT_DRAFTS:
                    self.cannot_load = True
                    raise
                level += 1

    def submit(self, job: Job) -> int:
        """Return the request's id. The worker gets it with the next call of `reports`."""
        self._retry_first_settings()
        request = OpenRequest(next(self._request_ids), job, self._level if self._fallback else 0)
        self._open[request.id] = request
        if self._fallback:
            text = f"since an earlier failure, the model runs {self._fallback}"
            self._notes.append((request.id, Note(text, is_routine=True)))
        return request.id

    def cancel(self, request_id: int, reason: StopReason = "interrupt") -> None:
        """The request still ends with a `Finished` or a `Failed`."""
        if request := self._open.get(request_id):
            request.cancel_reason = request.cancel_reason or reason

    def answer_now(self, closing: ThinkingBudget, request_id: int | None = None) -> None:
        """Close the thought of this request, or of all. Any thread may call it. `reports` tells the worker."""
        for request in list(self._open.values()):
            if request_id in (request.id, None) and not request.job.request.segments[-1].answer_now:
                request.answer_now = closing

    def stop_all(self) -> None:
        """For a caller with one job at a time, whose answer has reached a stop string."""
        for request_id in self._open:
            self.cancel(request_id, "stop")

    def interrupt(self) -> None:
        """For a signal handler. The first call ends all jobs in good order; a second, or one during a load, at once."""
        if self.was_interrupted or not self._is_loaded:
            raise KeyboardInterrupt
        self.was_interrupted = True
        self._send_cancels()

    def reports(self, setup: Setup, wake: socket | None = None) -> list[Report]:
        """Wait for the worker's next step, or until `wake` is readable. A request must be open.

        Each token of a reply comes once, whatever fails.
        """
        if self._notes:
            notes, self._notes = self._notes, []
            return notes
        self._retry_first_settings()
        lasting_level = self._level if self._fallback else 0
        is_loading = True
        try:
            self.load(setup)
            is_loading = False
            self._send_requests()
            answer = self._receive(_silence_limit(setup, self._level), wake)
        except RanksLost:  # no request can go on
            self._open.clear()
            raise
        except (BadInput, RunFailure) as error:
            reports = self._after_failure(error, lasting_level)
            self.cannot_load = is_loading and any(isinstance(event, Failed) for _, event in reports)
            return reports
        assert isinstance(answer, Reports)
        self.usage = answer.usage or self.usage
        return [report for report in answer.reports if self._is_news(*report)]

    def events(self, setup: Setup, job: Job) -> Iterator[Event]:
        """For a caller with one job at a time. An earlier job that it has abandoned is cancelled."""
        self.was_interrupted = False
        for abandoned in self._open:
            self.cancel(abandoned)
        self._send_cancels()
        self._open.clear()
        request_id = self.submit(job)
        while request_id in self._open:
            for _, event in self.reports(setup):
                if isinstance(event, Failed):
                    raise event.error
                yield event

    def shut_down(self) -> None:
        """Close for good, once the worker has finished its writes to the disk cache."""
        self.may_start_a_worker = False
        try:
            if (worker := self._worker) and self._is_loaded and self._writes_to_disk:
                worker.finish_writes()
        finally:
            self.close()

    def close(self) -> None:
        self.usage = Usage()
        self._is_loaded = False
        self._level = 0
        worker, self._worker = self._worker, None
        if worker:
            worker.close()

    @property
    def _fallback(self) -> str | None:
        return TAKEOVERS[self._level - 1] if self._level >= WITHOUT_GRAPHS else None

    def _is_news(self, request_id: int, event: Event | Failed) -> bool:
        """Take note of a report. A fresh worker reports a whole reply again, which is no news."""
        request = self._open.get(request_id)
        if request is None:
            return False
        request.has_begun = True
        if isinstance(event, Token):
            if event.index < len(request.tokens):
                return False
            if request.add_token(event):
                self._backoff.saw_token(has_first_settings=not self._fallback)
        elif isinstance(event, NewSegment):
            request.add_segment(event.segment)
        elif isinstance(event, Finished | Failed):
            del self._open[request_id]
        if isinstance(event, Finished):
            event.stats.recoveries = request.recoveries
            event.stats.fallback = self._fallback
        return True

    def _retry_first_settings(self) -> None:
        if not self._fallback or self.was_interrupted:
            return
        requests = list(self._open.values())
        if self._backoff.take_try(requests):
            note("a fresh process tries the first settings again")
            self.close()
            recovery.acquit(requests)
            for request in requests:
                request.withdraw()

    def _after_failure(self, error: Exception, lasting_level: int) -> list[Report]:
        """The worker has been closed. The next one keeps at least `lasting_level`, unless one request is to blame."""
        requests = list(self._open.values())
        self._backoff.saw_failure()
        if isinstance(error, REQUEST_ERRORS):  # the model cannot be loaded
            self._open.clear()
            return [(request.id, Failed(error)) for request in requests]
        suspects = recovery.suspects(requests)
        for request in [request for request in requests if request.has_begun] or suspects[:1]:
            request.recoveries += 1
        for request in requests:
            request.withdraw()
        if not self.recovers:
            return [(self._open.pop(request.id).id, Failed(error)) for request in suspects]
        level, first = max(recovery.strike(suspects), lasting_level), suspects[0]
        if recovery.is_guilty(suspects):
            del self._open[first.id]
            recovery.acquit(requests)
            return [(first.id, Failed(error))]
        self._level = level
        where = f"after token {len(first.tokens):,}" if len(requests) == 1 else f"{len(requests)} requests"
        return [(first.id, Note(f"{error}\nA fresh process takes over {where}, {TAKEOVERS[level - 1]}."))]

    def _send_requests(self) -> None:
        if joining := recovery.admissible(list(self._open.values())):
            self._send(Submit({request.id: request.job_at(self._level) for request in joining}))
            for request in joining:
                request.is_in_worker = True
        for request in self._open.values():
            if request.answer_now and request.has_begun and not request.is_answer_now_sent:
                request.is_answer_now_sent = True
                self._send(AnswerNow(request.id, request.answer_now))
        self._send_cancels()

    def _send_cancels(self) -> None:
        for request in list(self._open.values()):
            if self.was_interrupted:
                self.cancel(request.id)
            if request.cancel_reason and request.is_in_worker and not request.is_cancel_sent and self._is_loaded:
                request.is_cancel_sent = True
                self._send(Cancel(request.id, request.cancel_reason))

    def _send(self, message: ToWorker) -> None:
        if not self._worker:
            if not self.may_start_a_worker:
                raise BadInput("The model has been closed.")
            self._worker = RemoteWorker(self._patience) if self.recovers or self._patience else LocalWorker()
        self._worker.send(message)

    def _receive(self, silence_limit: float = math.inf, wake: socket | None = None) -> FromWorker:
        assert self._worker
        with self._closing_on_error():
            return self._worker.receive(silence_limit, wake)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """The worker has failed, or Ctrl-C has cut a message or a step in half."""
        try:
            yield
        except BaseException:
            self.close()
            raise

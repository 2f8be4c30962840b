"""Sees jobs through. When a worker fails, a fresh one takes over at the last token, with ever safer settings."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar, cast

from runtime.drafters.settings import DraftSettings
from runtime.errors import LastingFailure, RunFailure
from runtime.execution.devices import Device, probe_here
from runtime.execution.plan import Plan
from runtime.generation.events import Event, Failed, Finished, Note, Opened, Token
from runtime.runs.job import Job, Setup
from runtime.runs.protocol import Applied, Apply, Cancel, FromWorker, Load, Reports, Submit, ToWorker
from runtime.runs.worker import LocalWorker, RemoteWorker, Worker

T = TypeVar("T")

# Each takeover has safer settings than the one before. No layer moves, so the text stays the same.
_TAKEOVERS = "with the same settings", "without graphs", "without graphs or drafts"
_WITHOUT_GRAPHS, _WITHOUT_DRAFTS = 2, 3  # the number of failures that lead to each

_SILENT_SECONDS = 300
_SLOWEST_PREFILL = 2e10  # bytes of weights times tokens, in a second. Two AVX-512 cores reach six times this.


def _safer(setup: Setup, failures: int) -> Setup:
    plan = Plan(setup.plan.target) if failures >= _WITHOUT_DRAFTS else setup.plan
    if failures >= _WITHOUT_GRAPHS:
        plan = plan.with_settings(graphs=False)
    return replace(setup, plan=plan)


def _silence_limit(setup: Setup, failures: int) -> float:
    """Seconds. It grows with each failure, so that a machine which is only slow still finishes the run."""
    weights = sum(use.target.weights for use in setup.plan.uses)
    return (_SILENT_SECONDS + weights * setup.plan.target.settings.prompt_rows / _SLOWEST_PREFILL) * 4**failures


class Runner:
    def __init__(
        self, recovers: bool, on_opened: Callable[[Opened], None] = lambda _: None, patience: float | None = None
    ) -> None:
        """With `patience`, the worker is a process of its own even if it is not replaced, and may be silent so long."""
        self.recovers = recovers
        self.was_interrupted = False
        self._on_opened = on_opened
        self._patience = patience
        self._worker: Worker | None = None
        self._is_loaded = False
        self._request_ids = itertools.count()
        self._open_request: int | None = None  # the worker has been given it, and has not reported its end
        self._fallback = 0  # how many failures led to the settings of the loaded worker, if those are safer ones

    def probe(self, wanted: set[int] | None) -> tuple[tuple[Device, ...], list[str]]:
        """Opening a card takes some of its memory, so only the process that will use it does so."""
        return self.apply(probe_here, wanted)

    def apply(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function in the worker. No request may be open."""
        self._send(Apply(function, arguments))
        answer = self._receive()
        assert isinstance(answer, Applied)
        return cast(T, answer.result)

    def load(self, setup: Setup) -> None:
        if not self._is_loaded:
            self._send(Load(setup))
            while isinstance(answer := self._receive(), Opened):
                self._on_opened(answer)
            self._is_loaded = True

    def interrupt(self) -> None:
        """For a signal handler. The first call ends the job in good order; a second, or one during a load, at once."""
        if self.was_interrupted or not self._is_loaded:
            raise KeyboardInterrupt
        self.was_interrupted = True
        self._cancel_open_request()

    def events(self, setup: Setup, job: Job) -> Iterator[Event]:
        """Each token of the reply comes once, whatever fails."""
        sent: list[int] = []
        self.was_interrupted = False
        if earlier := self._fallback:
            yield Note(f"since an earlier failure, the model runs {_TAKEOVERS[earlier - 1]}")
        for recoveries in range(len(_TAKEOVERS) + 1):
            failures = min(earlier + recoveries, _WITHOUT_DRAFTS)
            attempt = replace(job, done=max(job.done, tuple(sent), key=len))
            if failures == _WITHOUT_DRAFTS:
                attempt = replace(attempt, drafting=DraftSettings())
            try:
                for event in self._attempt(setup, attempt, failures):
                    if isinstance(event, Token):
                        if event.index < len(sent):  # a fresh worker reports the whole reply again
                            continue
                        sent.append(event.id)
                    elif isinstance(event, Finished):
                        event.stats.recoveries = recoveries
                        event.stats.fallback = _TAKEOVERS[failures - 1] if self._fallback else None
                    yield event
                return
            except RunFailure as error:
                if isinstance(error, LastingFailure) or not self.recovers or recoveries == len(_TAKEOVERS):
                    raise
                settings = _TAKEOVERS[min(failures, len(_TAKEOVERS) - 1)]
                yield Note(f"{error}\nA fresh process takes over after token {len(sent):,}, {settings}.")

    def close(self) -> None:
        self._is_loaded = False
        self._open_request = None
        self._fallback = 0
        if self._worker:
            self._worker.close()
        self._worker = None

    def _attempt(self, setup: Setup, job: Job, failures: int) -> Iterator[Event]:
        abandoned, self._open_request = self._open_request, None  # while it is None, the signal handler sends nothing
        if abandoned is not None:
            self._send(Cancel(abandoned))
        self.load(_safer(setup, failures))
        self._fallback = failures if failures >= _WITHOUT_GRAPHS else 0
        request_id, silence_limit = next(self._request_ids), _silence_limit(setup, failures)
        self._send(Submit(request_id, job))
        self._open_request = request_id
        if self.was_interrupted:
            self._cancel_open_request()
        while self._open_request == request_id:
            answer = self._receive(silence_limit)
            assert isinstance(answer, Reports)
            for event in (event for owner, event in answer.reports if owner == request_id):
                if isinstance(event, Finished | Failed):
                    self._open_request = None
                if isinstance(event, Failed):
                    raise event.error
                yield event

    def _cancel_open_request(self) -> None:
        if self._open_request is not None:
            self._send(Cancel(self._open_request))

    def _send(self, message: ToWorker) -> None:
        if not self._worker:
            self._worker = RemoteWorker(self._patience) if self.recovers or self._patience else LocalWorker()
        with self._closing_on_error():
            self._worker.send(message)

    def _receive(self, silence_limit: float = math.inf) -> FromWorker:
        assert self._worker
        with self._closing_on_error():
            return self._worker.receive(silence_limit)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        """The worker has failed, or Ctrl-C has cut a message or a step in half."""
        try:
            yield
        except BaseException:
            self.close()
            raise

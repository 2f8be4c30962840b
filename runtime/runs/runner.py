"""Sees jobs through. When a worker fails, a fresh one takes over at the last token, with ever safer settings."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from runtime.drafters.settings import DraftSettings
from runtime.errors import LastingFailure, RunFailure
from runtime.execution.devices import Device, probe_here
from runtime.execution.plan import Plan
from runtime.generation.events import Event, Finished, Note, Opened, Token
from runtime.runs.job import Job, Setup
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


def after_tokens(count: int, events: Iterable[Event]) -> Iterator[Event]:
    """The events without their first tokens."""
    for event in events:
        if not isinstance(event, Token) or (count := count - 1) < 0:
            yield event


class Runner:
    def __init__(
        self, recovers: bool, on_opened: Callable[[Opened], None] = lambda _: None, patience: float | None = None
    ) -> None:
        """With `patience`, the worker is a process of its own even if it is not replaced, and may be silent so long."""
        self.recovers, self._on_opened, self._patience = recovers, on_opened, patience
        self._worker: Worker | None = None
        self._is_loaded = self._is_busy = self.was_interrupted = False
        self._fallback = 0  # how many failures led to the settings of the loaded worker, if those are safer ones

    def _call(self, method: str, argument: object, silence_limit: float = math.inf) -> Iterator[Any]:
        self._worker = self._worker or (
            RemoteWorker(self._patience) if self.recovers or self._patience else LocalWorker()
        )
        return self._worker.call(method, argument, silence_limit)

    def probe(self, wanted: set[int] | None) -> tuple[tuple[Device, ...], list[str]]:
        """Opening a card takes some of its memory, so only the process that will use it does so."""
        return self.apply(probe_here, wanted)

    def apply(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function in the worker."""
        (result,) = self._call("apply", (function, *arguments))
        return result

    def load(self, setup: Setup) -> None:
        if not self._is_loaded:
            for opened in self._call("load", setup):
                self._on_opened(opened)
            self._is_loaded = True

    def interrupt(self) -> None:
        """For a signal handler. The first call ends the job in good order; a second, or one during a load, at once."""
        if self.was_interrupted or not (self._worker and self._is_loaded):
            raise KeyboardInterrupt
        self.was_interrupted = True
        self._worker.interrupt()

    def events(self, setup: Setup, job: Job) -> Iterator[Event]:
        """Each token of the reply comes once, whatever fails."""
        sent: list[int] = []
        self.was_interrupted = False
        if self._is_busy:  # the last job failed, or was abandoned
            self.close()
        if earlier := self._fallback:
            yield Note(f"since an earlier failure, the model runs {_TAKEOVERS[earlier - 1]}")
        for recoveries, failures in enumerate(range(earlier, earlier + len(_TAKEOVERS) + 1)):
            failures = min(failures, _WITHOUT_DRAFTS)
            attempt = replace(job, done=max(job.done, tuple(sent), key=len))
            if failures == _WITHOUT_DRAFTS:
                attempt = replace(attempt, drafting=DraftSettings())
            try:
                for event in after_tokens(len(sent), self._attempt(setup, attempt, failures)):
                    if isinstance(event, Token):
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
                self.close()

    def _attempt(self, setup: Setup, job: Job, failures: int) -> Iterator[Event]:
        self._is_busy = True
        self.load(_safer(setup, failures))
        self._fallback = failures if failures >= _WITHOUT_GRAPHS else 0
        for event in self._call("generate", job, _silence_limit(setup, failures)):
            if self.was_interrupted and self._worker:  # the worker may have had no job yet when it was first told
                self._worker.interrupt()
            if not isinstance(event, Finished):
                yield event
        self._is_busy = False
        yield event

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker, self._is_loaded, self._fallback = None, False, 0

"""Sees jobs through. When a worker fails, a fresh one takes over at the last token, with ever safer settings."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from runtime.drafters.drafting import Drafting
from runtime.errors import LastingFailure, RunFailure
from runtime.execution.devices import Device, probe_here
from runtime.execution.plan import Plan
from runtime.generation.events import Event, Finished, Note, Opened, Token
from runtime.runs.job import Job, Setup
from runtime.runs.worker import LocalWorker, RemoteWorker, Worker

T = TypeVar("T")

_TAKEOVERS = "with the same settings", "without graphs", "without graphs or drafts"


def _safer(setup: Setup, failures: int) -> Setup:
    """No layer moves, so the text stays the same."""
    plan = setup.plan if failures < 3 else Plan(setup.plan.target)
    return replace(setup, plan=plan if failures < 2 else plan.with_settings(graphs=False))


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

    def _call(self, method: str, argument: object) -> Iterator[Any]:
        self._worker = self._worker or (
            RemoteWorker(self._patience) if self.recovers or self._patience else LocalWorker()
        )
        return self._worker.call(method, argument)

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
        for failures in range(len(_TAKEOVERS) + 1):
            attempt = replace(job, done=max(job.done, tuple(sent), key=len))
            attempt = replace(attempt, drafting=Drafting()) if failures == len(_TAKEOVERS) else attempt
            try:
                for event in after_tokens(len(sent), self._attempt(_safer(setup, failures), attempt)):
                    if isinstance(event, Token):
                        sent.append(event.id)
                    elif isinstance(event, Finished):
                        event.stats.recoveries = failures
                    yield event
                return
            except RunFailure as error:
                if isinstance(error, LastingFailure) or not self.recovers or failures == len(_TAKEOVERS):
                    raise
                yield Note(f"{error}\nA fresh process takes over after token {len(sent):,}, {_TAKEOVERS[failures]}.")

    def _attempt(self, setup: Setup, job: Job) -> Iterator[Event]:
        if self._is_busy:  # the last job failed, or was abandoned
            self.close()
        self._is_busy = True
        self.load(setup)
        for event in self._call("generate", job):
            if self.was_interrupted and self._worker:  # the worker may have had no job yet when it was first told
                self._worker.interrupt()
            if not isinstance(event, Finished):
                yield event
        self._is_busy = False
        yield event

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker, self._is_loaded = None, False

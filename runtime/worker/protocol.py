"""The messages between the command and its worker. They are pickled, and none of them needs torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from longdraft.runtime.generation.events import Opened, Report, StopReason, Usage
from longdraft.runtime.request import ThinkingBudget
from longdraft.runtime.worker.job import Job, Setup


@dataclass(frozen=True)
class Load:
    """The worker answers with `Opened`, and then with `Ready`."""

    setup: Setup


@dataclass(frozen=True)
class Submit:
    """The worker answers with `Reports`, until those have held each request's `Finished` or `Failed`."""

    jobs: dict[int, Job]  # by request id. They join the queue together, so their shared prefixes are known.


@dataclass(frozen=True)
class Cancel:
    """The request ends with this stop reason, unless it has ended already."""

    id: int
    reason: StopReason = "interrupt"


@dataclass(frozen=True)
class AnswerNow:
    """The request closes its thought, and reports a `NewSegment`, unless it has ended already."""

    id: int
    closing: ThinkingBudget


@dataclass(frozen=True)
class Apply:
    """Calls a function in the worker, which answers with `Applied`. It probes cards, and runs the doctor's checks."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Quit:
    """A worker process finishes its writes to the disk cache, and exits."""


@dataclass(frozen=True)
class Ready:
    pass


@dataclass(frozen=True)
class Reports:
    """What one step did. It is sent even if it is empty, as a sign of life."""

    reports: list[Report]
    usage: Usage | None = None


@dataclass(frozen=True)
class Applied:
    result: Any


@dataclass(frozen=True)
class Fatal:
    """An error that is no one request's own. Loaded models cannot be trusted after it."""

    error: Exception


ToWorker = Load | Submit | Cancel | AnswerNow | Apply | Quit
FromWorker = Opened | Ready | Reports | Applied | Fatal

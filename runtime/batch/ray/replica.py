"""A Ray actor that holds one copy of the model, and answers the items that the driver sends it. It writes no files."""

import functools
import io
import os
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from longdraft.cli.flags.load import EngineFlags
from longdraft.cli.flags.saving import TURN_SNAPSHOTS
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.identity import tokenizer_identity
from longdraft.runtime.batch.feeder import Answering
from longdraft.runtime.batch.items import Item
from longdraft.runtime.batch.origins import Origins
from longdraft.runtime.batch.ray.forwarding import Forwarding, NewLines
from longdraft.runtime.batch.results import filled_context
from longdraft.runtime.batch.samples import Defaults, Samples
from longdraft.runtime.batch.saved_samples import SavedSamples
from longdraft.runtime.errors import RunFailure, describe
from longdraft.runtime.llm_engine import Prepared
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.progress_bars import draw_progress
from longdraft.runtime.storage.arithmetic import release
from longdraft.runtime.storage.provenance import Provenance

_GATHER_SECONDS = 0.25  # how long an answer may wait for others, while the replica has enough items
_QUIET_SECONDS = 1  # after this long without an answer, the replica asks for items all the same


@dataclass(frozen=True)
class Assignment:
    """All that a replica needs to answer as the driver's own host would."""

    flags: EngineFlags
    folder: Path  # the driver's working directory, where the relative paths of those flags start
    identity: str  # of the driver's model
    tokenizer_identity: str
    model_bytes: int
    defaults: Defaults  # with the batch's seed and date
    slots: int | None
    most_slots: int
    recovers: bool
    saves: bool  # whether the driver keeps run files


class Loaded(NamedTuple):
    provenance: Provenance
    context: int
    slots: int


class Answered(NamedTuple):
    line: int  # of the item
    replies: list[dict[str, Any]]
    error: Exception | None


class Exchanged(NamedTuple):
    answered: list[Answered]
    new_lines: list[NewLines]


def _plain(error: Exception) -> Exception:
    """Without the classes and the causes that the driver may be unable to unpickle."""
    return (BadInput if isinstance(error, BadInput) else RunFailure)(describe(error))


def _reporting(method: Callable[..., Any]) -> Callable[..., tuple[Any, list[str]]]:
    """The driver gets the result or the error, and the notes that were written to stderr."""

    @functools.wraps(method)
    def reported(*arguments: Any) -> tuple[Any, list[str]]:
        with redirect_stderr(io.StringIO()) as notes:
            try:
                result = method(*arguments)
            except Exception as error:
                result = _plain(error)
        return result, notes.getvalue().splitlines()

    return reported


class Replica:
    def hello(self) -> tuple[str, str]:
        """The host and the release. Every release must answer this call in this form."""
        return socket.gethostname(), release()

    @_reporting
    def load(self, assignment: Assignment, cores: int) -> Loaded:
        draw_progress()  # for its notices
        flags = assignment.flags
        if assignment.folder.is_dir():
            os.chdir(assignment.folder)
        if flags.devices.threads <= 0:  # Ray counts logical cores
            flags = flags._replace(devices=replace(flags.devices, threads=min(cores, default_threads())))
        with redirect_stderr(io.StringIO()):  # the driver has given these notes itself
            prepared = Prepared(flags, assignment.recovers)
            if prepared.identity != assignment.identity:
                raise BadInput(f"its {prepared.target.file.path} is another model than the driver's.")
            if tokenizer_identity(prepared.target.file) != assignment.tokenizer_identity:
                raise BadInput(f"its {prepared.target.file.path} has another tokenizer or template than the driver's.")
            samples = Samples(prepared, assignment.defaults)
        plan_request = prepared.plan_request(snapshots=TURN_SNAPSHOTS)
        prepared.settle(plan_request, assignment.defaults.sampling.seed, assignment.slots, assignment.most_slots)
        prepared.load()
        placed = prepared.setup.plan.target
        self._slots = placed.settings.slots
        self._waiting = deque[Item]()
        self._held = 0
        self._forwarding = Forwarding()
        saved = SavedSamples(prepared, samples, Origins(prepared, assignment.defaults), self._forwarding.journal)
        samples_of = saved.of if assignment.saves else samples.of
        self._answering = Answering(prepared, samples_of, lambda: self._waiting.popleft() if self._waiting else None)
        return Loaded(Provenance.of(placed), prepared.context, self._slots)

    @_reporting
    def exchange(self, items: list[tuple[Item, dict[int, list[bytes]]]]) -> Exchanged:
        """Take more items, and work until there is something to report. The worker goes on between two calls.

        Each item comes with the lines of the run files that it has already.
        """
        for item, saved in items:
            self._waiting.append(item)
            self._forwarding.receive(item, saved)
        self._held += len(items)
        answers: list[Answered] = []
        new_lines: list[NewLines] = []
        start = time.monotonic()
        while self._answering.advance():
            for item, replies, error, _ in self._answering.take_complete():
                answers.append(Answered(item.line, replies, error and _plain(error)))
                new_lines += self._forwarding.finish(item, may_go_on=bool(error or filled_context(replies)))
                self._held -= 1
            if answers and self._held <= 2 * self._slots:
                break
            if time.monotonic() - start > (_GATHER_SECONDS if answers else _QUIET_SECONDS):
                break
        return Exchanged(answers, new_lines + self._forwarding.take_due())

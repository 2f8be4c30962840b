"""A Ray actor that holds one copy of the model, and answers the items that the driver sends it. It writes no files."""

import functools
import os
import socket
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.identity import tokenizer_identity
from longdraft.gguf_loader.progress import Notice, Progress, listen
from longdraft.runtime.batch.feeder import SlotFeeder
from longdraft.runtime.batch.items import Item, ItemNumber
from longdraft.runtime.batch.ray.forwarding import Forwarding, NewLines
from longdraft.runtime.batch.results import filled_context
from longdraft.runtime.batch.samples import Defaults, Samples
from longdraft.runtime.batch.saved_samples import SavedSamples
from longdraft.runtime.config.options import LoadOptions
from longdraft.runtime.errors import plain_error
from longdraft.runtime.llm_engine import LLMEngine, Workload
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.storage.arithmetic import release
from longdraft.runtime.storage.provenance import Provenance

_GATHER_SECONDS = 0.25  # how long an answer may wait for others, while the replica has enough items
_QUIET_SECONDS = 1  # after this long without an answer, the replica asks for items all the same


@dataclass(frozen=True)
class Assignment:
    """All that a replica needs to answer as the driver's own host would."""

    options: LoadOptions
    folder: Path  # the driver's working directory, where the relative paths of those options start
    identity: str  # of the driver's model
    tokenizer_identity: str
    model_bytes: int
    defaults: Defaults  # with the batch's seed and date
    workload: Workload
    recovers: bool
    saves: bool  # whether the driver keeps run files

    @classmethod
    def of(cls, engine: LLMEngine, workload: Workload, defaults: Defaults, saves: bool) -> "Assignment":
        file, recovers = engine.target.file, engine.executor.recovers
        model = file.identity, tokenizer_identity(file.metadata), file.nbytes
        return cls(engine.options, Path.cwd(), *model, defaults, workload, recovers, saves)


class Loaded(NamedTuple):
    provenance: Provenance
    context: int
    slots: int


class Answered(NamedTuple):
    number: ItemNumber
    replies: list[dict[str, Any]]
    error: Exception | None


class Exchanged(NamedTuple):
    answered: list[Answered]
    new_lines: list[NewLines]


def _reporting(method: Callable[..., Any]) -> Callable[..., tuple[Any, list[str]]]:
    """The driver gets the result or the error, and the lines that a command would have printed."""

    @functools.wraps(method)
    def reported(*arguments: Any) -> tuple[Any, list[str]]:
        events: list[Progress | Notice] = []
        listen(events.append)
        try:
            result = method(*arguments)
        except Exception as error:
            result = plain_error(error)
        return result, [f"note: {x.text}" if x.is_note else x.text for x in events if isinstance(x, Notice)]

    return reported


class Replica:
    def hello(self) -> tuple[str, str]:
        """The host and the release. Every release must answer this call in this form."""
        return socket.gethostname(), release()

    @_reporting
    def load(self, assignment: Assignment, cores: int) -> Loaded:
        options, defaults = assignment.options, assignment.defaults
        if assignment.folder.is_dir():
            os.chdir(assignment.folder)
        threads = options.threads or min(cores, default_threads())  # Ray counts logical cores
        listener = listen(None)  # the driver has given the next notes itself
        engine = LLMEngine(replace(options, threads=threads), assignment.recovers)
        if engine.identity != assignment.identity:
            raise BadInput(f"its {engine.target.file.path} is another model than the driver's.")
        if tokenizer_identity(engine.target.file.metadata) != assignment.tokenizer_identity:
            raise BadInput(f"its {engine.target.file.path} has another tokenizer or template than the driver's.")
        samples = Samples(engine, defaults)
        listen(listener)
        engine.plan_memory(assignment.workload, defaults.options.seed)
        engine.load()
        placed = engine.setup.plan.target
        self._slots = placed.settings.slots
        self._waiting = deque[Item]()
        self._held = 0
        self._forwarding = Forwarding()
        saved = SavedSamples(engine, samples, self._forwarding.journal)
        samples_of = saved.of if assignment.saves else samples.of
        self._feeder = SlotFeeder(engine, samples_of, lambda: self._waiting.popleft() if self._waiting else None)
        return Loaded(Provenance.of(placed), engine.context, self._slots)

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
        while self._feeder.advance():
            for item, replies, error, _ in self._feeder.take_complete():
                answers.append(Answered(item.number, replies, error and plain_error(error)))
                new_lines += self._forwarding.finish(item, may_go_on=bool(error or filled_context(replies)))
                self._held -= 1
            if answers and self._held <= 2 * self._slots:
                break
            if time.monotonic() - start > (_GATHER_SECONDS if answers else _QUIET_SECONDS):
                break
        return Exchanged(answers, new_lines + self._forwarding.take_due())

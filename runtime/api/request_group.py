"""One call of an `LLM` method: its requests, from their submission to their replies. It never waits for the engine."""

import copy
import time
from collections import deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial

from longdraft.gguf_loader.progress import note
from longdraft.runtime.api.keywords import in_keywords
from longdraft.runtime.api.replies import Chunk, Reply
from longdraft.runtime.chat.reply_parser import Piece, Text
from longdraft.runtime.chat.tool_calls import BadCall, Call
from longdraft.runtime.generation.events import Failed, Token
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.requests.vote import Vote
from longdraft.runtime.runs.saving import recording
from longdraft.runtime.storage.run_file import RunFile
from longdraft.runtime.worker.engine_thread import Delivery, EngineThread, Ticket
from longdraft.runtime.worker.job import Job

_COALESCE_SECONDS = 0.1


@dataclass(eq=False)
class OpenSample:
    """One sequence. A prompt has as many as its `n`."""

    job: Job
    collector: ReplyCollector
    open_run_file: Callable[[], RunFile] | None = None
    error: Exception | None = None
    vote: Vote | None = None
    voters: list["OpenSample"] = field(default_factory=list, repr=False)  # all the samples of its prompt, in a vote
    is_needless: bool = False  # whether earlier samples have settled its vote


def reply_of(samples: list[OpenSample]) -> Reply:
    replies = [Reply(**sample.collector.fields(sample.error)) for sample in samples if not sample.is_needless]
    if len(samples) == 1 and not samples[0].vote:
        return replies[0]
    error = next((each.error for each in replies if each.error), None)
    vote = samples[0].vote.fields([each.text for each in replies]) if samples[0].vote and not error else None
    return replace(replies[0], samples=replies, error=error, vote=vote)


def raise_failure(samples: list[OpenSample]) -> None:
    for sample in samples:
        if sample.error and not sample.is_needless:
            raise sample.error


def _chunk(piece: Piece) -> Chunk | None:
    match piece:
        case Text("answer", text):
            return Chunk(text=text)
        case Text("thought", text):
            return Chunk(reasoning=text)
        case BadCall():  # it stays in the answer
            return Chunk(text=piece.text)
        case Call():
            return Chunk(tool_call=asdict(piece))
    return None


def coalescing_tokens(deliver: Callable[[Delivery], object]) -> Callable[[Delivery], None]:
    """Deliver the tokens of several steps at once. Waking the caller at each step takes a core from the kernels."""
    held: Delivery = []
    due = 0.0

    def hold(events: Delivery) -> None:
        nonlocal held, due
        held += events
        if time.monotonic() >= due or not all(isinstance(event, Token) for _, event in events):
            deliver(held)
            held, due = [], time.monotonic() + _COALESCE_SECONDS

    return hold


class RequestGroup:
    def __init__(
        self, thread: EngineThread, samples: list[OpenSample], window: int, deliver: Callable[[Delivery], object]
    ) -> None:
        """At most `window` samples are submitted at a time, so that other calls get their turn."""
        self.ended = 0  # samples
        self.may_wait = any(sample.collector.may_wait or sample.open_run_file for sample in samples)
        self._thread = thread
        self._waiting = deque(samples)
        self._window = window
        self._deliver = deliver
        self._running: dict[Ticket, OpenSample] = {}
        self._run_files: dict[OpenSample, RunFile] = {}

    def fill_window(self) -> bool:
        """Submit as many samples as there is room for. Return whether any events are still to come."""
        tickets = []
        while self._waiting and len(self._running) < self._window:
            sample = self._waiting.popleft()
            if sample.open_run_file:
                run_file = self._run_files[sample] = sample.open_run_file()
                sample.job = recording(sample.job, sample.collector, run_file)
            tickets.append(ticket := Ticket(sample.job, self._deliver))
            sample.collector.on_stop = partial(self._thread.cancel, ticket, "stop")
            self._running[ticket] = sample
        if tickets:
            self._thread.submit(tickets)
        return bool(self._running)

    def take(self, events: Delivery) -> list[Chunk]:
        pieces = []
        for ticket, event in events:
            sample = self._running[ticket]
            if isinstance(event, Failed):
                sample.error = copy.copy(event.error)  # other requests may have failed with the same object
                sample.error.args = (in_keywords(str(event.error)),)
                pieces += sample.collector.flush()
            else:
                pieces += sample.collector.take(event)
            if sample.error or sample.collector.finished:
                self._end(self._running.pop(ticket))
        return list(filter(None, map(_chunk, pieces)))

    def close(self) -> None:
        """Cancel what is still running. Its run file keeps the tokens so far."""
        for ticket in list(self._running):
            self._thread.cancel(ticket)
        for run_file in self._run_files.values():
            run_file.sync()
            run_file.close()

    def _end(self, sample: OpenSample) -> None:
        self.ended += 1
        if fault := sample.collector.schema_fault:
            note(fault)
        finished, run_file = sample.collector.finished, self._run_files.get(sample)
        if run_file and finished and finished.reason not in sample.job.resumable:
            run_file.drop_state()
        if sample.vote and (count := sample.vote.settled_among(each.collector for each in sample.voters)):
            self._drop(sample.voters[count:])

    def _drop(self, samples: list[OpenSample]) -> None:
        for sample in samples:
            sample.is_needless = True
            if sample in self._waiting:
                self._waiting.remove(sample)
                self.ended += 1
        for ticket, sample in self._running.items():
            if sample.is_needless:
                self._thread.cancel(ticket, "stop")

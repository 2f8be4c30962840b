"""The server's open sequences: it limits their number, and hands their events to the event loop."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from longdraft.runtime.generation.events import Event, Failed, Finished, PromptProgress, Stats, StopReason, Token
from longdraft.runtime.worker.engine_thread import Delivery, EngineThread, Ticket
from longdraft.runtime.worker.executor import Executor
from longdraft.runtime.worker.job import Job, Setup
from longdraft.server.errors import CANNOT_LOAD, SHUTTING_DOWN, ApiError

Inbox = asyncio.Queue[tuple[int, Event | Failed]]  # each event with the index of its sequence
OnEnd = Callable[["OpenSequence", Stats], None]  # the event loop calls it once per sequence, even after a disconnect


@dataclass(eq=False)
class OpenSequence:
    """One sequence of an HTTP request, with the counts that /metrics and /slots show."""

    ticket: Ticket
    inbox: Inbox  # it has no limit, so a slow reader stalls nobody
    index: int
    on_end: OnEnd
    is_running: bool = False
    cached_tokens: int = 0  # prompt tokens that were found in the cache
    prefilled_tokens: int = 0  # prompt tokens so far, the cached ones included
    generated_tokens: int = 0
    prompt_seconds: float = 0
    generate_seconds: float = 0
    _last_event_at: float = 0

    def record_time(self) -> None:
        """Call it before each event is counted. The first token ends the prompt's time."""
        now = time.monotonic()
        if self.is_running and self.generated_tokens:
            self.generate_seconds += now - self._last_event_at
        elif self.is_running:
            self.prompt_seconds += now - self._last_event_at
        self._last_event_at = now

    def record_progress(self, progress: PromptProgress) -> None:
        if not self.is_running:  # the first report gives the cache hit
            self.is_running = True
            self.cached_tokens = progress.tokens_read
        # A fresh worker starts again from 0, and prefills the reply too.
        of_prompt = min(progress.tokens_read, len(self.ticket.job.request.prompt))
        self.prefilled_tokens = max(self.prefilled_tokens, of_prompt)


class RequestQueue:
    """Its methods belong to the event loop."""

    def __init__(self, executor: Executor, setup: Setup, most_waiting: int, retries_load: bool) -> None:
        self.thread = EngineThread(executor, setup, retries_load)
        self.pages = setup.plan.target.settings.pages
        self.open: dict[Ticket, OpenSequence] = {}  # in the order of arrival
        self.is_stopping = False
        self._setup = setup
        self._most_open = setup.plan.target.settings.slots + most_waiting

    def start(self, on_ready: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        """The model loads in the background. `on_failure` gets fatal errors, such as a failed load."""
        in_loop = asyncio.get_running_loop().call_soon_threadsafe
        self._deliver: Callable[[Delivery], object] = lambda events: in_loop(self._take, events)
        self.thread.start(lambda: in_loop(on_ready), lambda error: in_loop(on_failure, error))
        if self._setup.ranks:  # an idle server must notice a lost rank too
            lost = asyncio.wrap_future(self._setup.ranks.ring.failure)
            lost.add_done_callback(lambda _: on_failure(lost.result()))

    @property
    def is_working(self) -> bool:
        return self.thread.is_ready and not (self.thread.has_ended or self.thread.executor.cannot_load)

    def check_ready(self) -> None:
        """The health routes need no key, so the message names no file."""
        if self.thread.executor.cannot_load:
            raise ApiError(503, CANNOT_LOAD)

    def check_room(self, count: int) -> None:
        if self.is_stopping:
            raise ApiError(503, SHUTTING_DOWN)
        if count > self._most_open:
            raise ApiError(400, f"The request has {count} sequences, and the server takes {self._most_open} at a time.")
        if len(self.open) + count > self._most_open:
            raise ApiError(429, f"The queue is full: {len(self.open)} sequences are open. Try again later.")

    def submit(self, jobs: list[Job], inbox: Inbox, on_end: OnEnd) -> list[Ticket]:
        self.check_room(len(jobs))
        tickets = [Ticket(job, self._deliver) for job in jobs]
        self.thread.submit(tickets)
        self.open |= {ticket: OpenSequence(ticket, inbox, index, on_end) for index, ticket in enumerate(tickets)}
        return tickets

    def cancel(self, ticket: Ticket, reason: StopReason = "interrupt") -> None:
        self.thread.cancel(ticket, reason)

    def stop(self) -> None:
        """Fail every open request."""
        self.is_stopping = True
        error = ApiError(503, SHUTTING_DOWN)
        self._take([(ticket, Failed(error)) for ticket in self.open])
        self.thread.stop(error)

    def _take(self, events: Delivery) -> None:
        for ticket, event in events:
            if not (sequence := self.open.get(ticket)):
                continue
            sequence.inbox.put_nowait((sequence.index, event))
            if isinstance(event, Token | PromptProgress):
                sequence.record_time()
            if isinstance(event, Token):
                sequence.generated_tokens += 1
            elif isinstance(event, PromptProgress):
                sequence.record_progress(event)
            elif isinstance(event, Finished | Failed):
                del self.open[ticket]
                sequence.on_end(sequence, event.stats if isinstance(event, Finished) else Stats(""))

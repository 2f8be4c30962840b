"""Runs the `Runner` in a thread of its own, so that the event loop never waits for a step."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from longdraft.cli.terminal.messages import note, note_once, say
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.errors import RanksLost, RunFailure
from longdraft.runtime.generation.events import Event, Failed, Finished, Note, PromptProgress, Stats, Token, Usage
from longdraft.runtime.worker.job import Job, Setup
from longdraft.runtime.worker.runner import Runner
from longdraft.server.errors import ApiError

Inbox = asyncio.Queue[tuple[int, Event | Failed]]  # each event with the index of its ticket
OnEnd = Callable[["Ticket", Stats], None]  # the event loop calls it once per ticket, even after a disconnect

_WATCH_SECONDS = 1  # between two looks at an idle worker
_RELOAD_SECONDS = 5  # between two tries to load a model that cannot be loaded


@dataclass(eq=False)
class Ticket:
    """One sequence of an HTTP request."""

    job: Job
    inbox: Inbox  # it has no limit, so a slow reader stalls nobody
    index: int
    on_end: OnEnd
    is_running: bool = False
    cached_tokens: int = 0  # prompt tokens that were found in the cache
    prefilled_tokens: int = 0  # prompt tokens so far, the cached ones included
    generated_tokens: int = 0
    request_id: int | None = None  # only the runner's thread uses this

    def record_progress(self, progress: PromptProgress) -> None:
        if not self.is_running:  # the first report gives the cache hit
            self.is_running = True
            self.cached_tokens = progress.tokens_read
        of_prompt = min(progress.tokens_read, len(self.job.request.prompt))  # a fresh worker prefills the reply too
        self.prefilled_tokens = max(self.prefilled_tokens, of_prompt)  # a fresh worker starts again from 0


class EngineThread:
    """Its public methods belong to the event loop."""

    def __init__(self, runner: Runner, setup: Setup, most_waiting: int) -> None:
        self.is_ready = False
        self.open: dict[Ticket, None] = {}  # in the order of arrival
        self._runner = runner
        self._setup = setup
        self._most_open = setup.plan.target.settings.slots + most_waiting
        self.is_stopping = False
        self._commands = SimpleQueue[Callable[[], None]]()
        self._woken, self._wake = socket.socketpair()
        self._woken.setblocking(False)
        self._wake.setblocking(False)
        self._tickets: dict[int, Ticket] = {}  # by request id

    @property
    def usage(self) -> Usage:
        return self._runner.usage

    @property
    def fallback_level(self) -> int:
        return self._runner.fallback_level

    def check_ready(self) -> None:
        """The health routes need no key, so the message names no file."""
        if not self.is_ready:
            raise ApiError(503, "The model is loading.")
        if self._runner.cannot_load:
            raise ApiError(503, "The model cannot be loaded. The server's log has the cause.")

    def start(self, on_ready: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        """The model loads in the background. `on_failure` gets fatal errors, such as a failed load."""
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, args=(on_ready, on_failure), daemon=True)
        self._thread.start()
        if self._setup.ranks:  # an idle server must notice a lost rank too
            lost = asyncio.wrap_future(self._setup.ranks.ring.failure)
            lost.add_done_callback(lambda _: on_failure(lost.result()))

    def check_room(self, count: int) -> None:
        if self.is_stopping:
            raise ApiError(503, "The server is shutting down.")
        if count > self._most_open:
            raise ApiError(400, f"The request has {count} sequences, and the server takes {self._most_open} at a time.")
        if len(self.open) + count > self._most_open:
            raise ApiError(429, f"The queue is full: {len(self.open)} sequences are open. Try again later.")

    def submit(self, jobs: list[Job], inbox: Inbox, on_end: OnEnd) -> list[Ticket]:
        self.check_room(len(jobs))
        tickets = [Ticket(job, inbox, index, on_end) for index, job in enumerate(jobs)]
        self.open |= dict.fromkeys(tickets)
        self._command(lambda: self._submit(tickets))
        return tickets

    def cancel(self, ticket: Ticket) -> None:
        """Its last event is still a `Finished` or a `Failed`."""
        if ticket in self.open:
            self._command(lambda: self._cancel(ticket))

    def stop(self) -> None:
        """Fail every open request."""
        self.is_stopping = True
        self._deliver([(ticket, Failed(ApiError(503, "The server is shutting down."))) for ticket in self.open])
        self._command(lambda: None)

    def join(self) -> None:
        """A thread that is loading the model does not end until its worker is closed.

        With several ranks the steps run in that thread, and the process must not free their memory during one.
        """
        self._thread.join(None if self._setup.ranks and self.is_ready else 0.5)

    def _command(self, command: Callable[[], None]) -> None:
        self._commands.put(command)
        with contextlib.suppress(BlockingIOError):  # it has many wake-ups to read already
            self._wake.send(b".")

    def _deliver(self, events: list[tuple[Ticket, Event | Failed]]) -> None:
        for ticket, event in events:
            if isinstance(event, Note):
                (note_once if event.is_routine else note)(event.text)
            elif ticket in self.open:
                ticket.inbox.put_nowait((ticket.index, event))
                if isinstance(event, Token):
                    ticket.generated_tokens += 1
                elif isinstance(event, PromptProgress):
                    ticket.record_progress(event)
                elif isinstance(event, Finished | Failed):
                    del self.open[ticket]
                    ticket.on_end(ticket, event.stats if isinstance(event, Finished) else Stats(""))

    # The runner's thread

    def _run(self, on_ready: Callable[[], None], on_failure: Callable[[Exception], None]) -> None:
        try:
            self._runner.load(self._setup)
            self.is_ready = True
            self._loop.call_soon_threadsafe(on_ready)
            while not self.is_stopping:
                self._obey_commands()
                if self._runner.has_open_requests and not self.is_stopping:
                    self._pass_on_a_step()
        except Exception as error:
            if not self.is_stopping:
                self._loop.call_soon_threadsafe(on_failure, error)

    def _obey_commands(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._woken.recv(1 << 16)
        if not self._runner.has_open_requests:
            self._wait_for_a_command()()
        while not self._commands.empty():
            self._commands.get()()

    def _wait_for_a_command(self) -> Callable[[], None]:
        """Meanwhile the model is kept loaded, so that the health routes tell the truth."""
        problem = ""
        while True:
            with contextlib.suppress(Empty):
                return self._commands.get(timeout=_RELOAD_SECONDS if problem else _WATCH_SECONDS)
            try:
                self._runner.keep_loaded(self._setup)
                problem = ""
            except RanksLost:
                raise
            except (BadInput, RunFailure) as error:
                if str(error) != problem and not self.is_stopping:
                    say(f"error: {error}")
                problem = str(error)

    def _pass_on_a_step(self) -> None:
        events = []
        for request_id, event in self._runner.reports(self._setup, self._woken):
            events.append((self._tickets[request_id], event))
            if isinstance(event, Finished | Failed):
                del self._tickets[request_id]
        if events:
            self._loop.call_soon_threadsafe(self._deliver, events)

    def _submit(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.request_id = self._runner.submit(ticket.job)
            self._tickets[ticket.request_id] = ticket

    def _cancel(self, ticket: Ticket) -> None:
        assert ticket.request_id is not None
        self._runner.cancel(ticket.request_id)

"""Steps an `Executor` in a thread of its own, so that any thread or event loop can submit jobs at any time."""

import contextlib
import socket
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note, note_once, say
from longdraft.runtime.errors import RanksLost, RunFailure
from longdraft.runtime.generation.events import Event, Failed, Finished, Note, StopReason
from longdraft.runtime.request import ThinkingBudget
from longdraft.runtime.worker.executor import Executor
from longdraft.runtime.worker.job import Job, Setup

_WATCH_SECONDS = 1  # between two looks at an idle worker
_RELOAD_SECONDS = 5  # between two tries to load a model that cannot be loaded

Delivery = list[tuple["Ticket", Event | Failed]]


@dataclass(eq=False)
class Ticket:
    """A submitted job. Its last event is a `Finished` or a `Failed`."""

    job: Job
    deliver: Callable[[Delivery], object]  # The engine's thread calls it once for each step. It must not wait.
    request_id: int | None = None


class EngineThread:
    def __init__(self, executor: Executor, setup: Setup, retries_load: bool = False) -> None:
        """With `retries_load`, a worker that fails during the first load is replaced, as a later one would be."""
        self._load = executor.keep_loaded if retries_load else executor.load
        self.executor = executor
        self.is_ready = False
        self._setup = setup
        self._ending: Exception | None = None  # why no more jobs are taken
        self._open: dict[Ticket, None] = {}
        self._lock = threading.RLock()  # for those two. The garbage collector may cancel a dropped stream at any point.
        self._commands = SimpleQueue[Callable[[], None]]()
        self._woken, self._wake = socket.socketpair()
        self._woken.setblocking(False)
        self._wake.setblocking(False)
        self._tickets: dict[int, Ticket] = {}  # by request id. Only the engine's thread uses this.

    @property
    def has_ended(self) -> bool:
        return self._ending is not None

    def start(
        self, on_ready: Callable[[], object] = lambda: None, on_failure: Callable[[Exception], object] = lambda _: None
    ) -> None:
        """The thread calls these once the model is loaded, and after a fatal error."""
        self._thread = threading.Thread(target=self._run, args=(on_ready, on_failure), daemon=True)
        self._thread.start()

    def submit(self, tickets: list[Ticket]) -> None:
        with self._lock:
            if self._ending:
                raise self._ending
            self._open |= dict.fromkeys(tickets)
        self._command(lambda: self._submit(tickets))

    def cancel(self, ticket: Ticket, reason: StopReason = "interrupt") -> None:
        if ticket in self._open:
            self._command(lambda: self._cancel(ticket, reason))

    def answer_now(self, ticket: Ticket, closing: ThinkingBudget) -> None:
        def command() -> None:
            if ticket.request_id is not None:
                self.executor.answer_now(closing, ticket.request_id)

        self._command(command)

    def stop(self, error: Exception) -> None:
        """Every open job fails with this error, and so does every later one."""
        with self._lock:
            self._ending = self._ending or error
            self._deliver([(ticket, Failed(error)) for ticket in self._open])
        self._command(lambda: None)

    def join(self) -> None:
        """A thread that is loading the model does not end until its worker is closed.

        With several ranks the steps run in that thread, and the process must not free their memory during one.
        """
        if threading.current_thread() is not self._thread:
            self._thread.join(None if self._setup.ranks and self.is_ready else 0.5)

    def _command(self, command: Callable[[], None]) -> None:
        self._commands.put(command)
        with contextlib.suppress(OSError):  # the thread has many wake-ups to read already, or it has ended
            self._wake.send(b".")

    def _deliver(self, events: Delivery) -> None:
        by_receiver = defaultdict(list)
        with self._lock:
            for ticket, event in events:
                if ticket in self._open:
                    by_receiver[ticket.deliver].append((ticket, event))
                    if isinstance(event, Finished | Failed):
                        del self._open[ticket]
            for deliver, own in by_receiver.items():
                with contextlib.suppress(RuntimeError):  # the receiver's event loop has been closed
                    deliver(own)

    # The engine's thread

    def _run(self, on_ready: Callable[[], object], on_failure: Callable[[Exception], object]) -> None:
        try:
            self._load(self._setup)
            self.is_ready = True
            on_ready()
            while not self._ending:
                self._obey_commands()
                if self.executor.has_open_requests and not self._ending:
                    self._pass_on_a_step()
        except Exception as error:
            if not self._ending:
                on_failure(error)
                self.stop(error)
        finally:
            self._woken.close()
            self._wake.close()

    def _obey_commands(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._woken.recv(1 << 16)
        if not self.executor.has_open_requests:
            self._wait_for_a_command()()
        while not self._commands.empty():
            self._commands.get()()

    def _wait_for_a_command(self) -> Callable[[], None]:
        """Meanwhile the model is kept loaded, so that a server's health routes tell the truth."""
        problem = ""
        while True:
            with contextlib.suppress(Empty):
                return self._commands.get(timeout=_RELOAD_SECONDS if problem else _WATCH_SECONDS)
            try:
                self.executor.keep_loaded(self._setup)
                problem = ""
            except RanksLost:
                raise
            except (BadInput, RunFailure) as error:
                if str(error) != problem and not self._ending:
                    say(f"error: {error}")
                problem = str(error)

    def _pass_on_a_step(self) -> None:
        events: Delivery = []
        for request_id, event in self.executor.reports(self._setup, self._woken):
            if isinstance(event, Note):
                if not self._ending:  # Otherwise it is about the worker's own end.
                    (note_once if event.is_routine else note)(event.text)
                continue
            events.append((self._tickets[request_id], event))
            if isinstance(event, Finished | Failed):
                del self._tickets[request_id]
        self._deliver(events)

    def _submit(self, tickets: list[Ticket]) -> None:
        for ticket in tickets:
            ticket.request_id = self.executor.submit(ticket.job)
            self._tickets[ticket.request_id] = ticket

    def _cancel(self, ticket: Ticket, reason: StopReason) -> None:
        if ticket.request_id is not None:  # Ctrl-C may have cut its submission short
            self.executor.cancel(ticket.request_id, reason)

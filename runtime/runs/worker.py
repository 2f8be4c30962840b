"""Holds a station in this process, or in one of its own that can die without taking the run with it."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from functools import cached_property
from multiprocessing.connection import Connection, Pipe
from typing import TYPE_CHECKING, Any, Protocol

from gguf_loader.errors import BadInput
from runtime.errors import LastingFailure, RunFailure, describe

if TYPE_CHECKING:
    from runtime.runs.station import Station

_INTERRUPT, _END = signal.SIGUSR1, Ellipsis


class Worker(Protocol):
    def call(self, method: str, argument: Any) -> Iterator[Any]:
        """A method of the station, or `apply` with a function and its arguments.

        The results must be taken to their end, or the worker closed."""

    def interrupt(self) -> None: ...

    def close(self) -> None: ...


class LocalWorker:
    @cached_property
    def _station(self) -> "Station":
        from runtime.runs.station import Station  # it imports torch, which takes seconds

        return Station()

    def call(self, method: str, argument: Any) -> Iterator[Any]:
        if method == "apply":
            yield argument[0](*argument[1:])
        else:
            yield from getattr(self._station, method)(argument)

    def interrupt(self) -> None:
        if "_station" in vars(self):
            self._station.interrupt()

    def close(self) -> None:
        vars(self).pop("_station", None)


def _ignore_signals() -> None:
    """Ctrl-C reaches the whole process group, and it is the parent that decides what it means."""
    for number in (signal.SIGINT, _INTERRUPT):
        signal.signal(number, signal.SIG_IGN)


class Hang(RunFailure):
    pass


class RemoteWorker:
    def __init__(self, patience: float | None = None) -> None:
        """`patience` is the longest silence, in seconds."""
        (self._connection, theirs), self._patience = Pipe(), patience
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                preexec_fn=_ignore_signals,
            )

    def call(self, method: str, argument: Any) -> Iterator[Any]:
        try:
            self._connection.send((method, argument))
            while (result := self._receive()) is not _END:
                if isinstance(result, Exception):
                    raise result
                yield result
        except (EOFError, OSError) as error:
            self.close()
            code = self._process.returncode
            ending = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            raise RunFailure(f"the worker process died ({ending})") from error

    def _receive(self) -> Any:
        if self._patience and not self._connection.poll(self._patience):
            raise Hang(f"the worker process was silent for {self._patience:g} seconds")
        return self._connection.recv()

    def interrupt(self) -> None:
        self._process.send_signal(_INTERRUPT)

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._connection.close()


def _plain(error: Exception) -> Exception:
    """A copy that the parent can read without importing torch."""
    kind = next((kind for kind in (BadInput, LastingFailure) if isinstance(error, kind)), RunFailure)
    copy = kind(describe(error))
    copy.add_note("In the worker: " + "".join(traceback.format_exception(error)))
    return copy


def _follow_the_parent() -> None:
    """Its end of standard input closes however it ends."""
    os.read(0, 1)
    os._exit(1)


def _serve(connection: Connection) -> None:
    worker = LocalWorker()
    threading.Thread(target=_follow_the_parent, daemon=True).start()
    signal.signal(_INTERRUPT, lambda *_: worker.interrupt())
    while True:
        results = worker.call(*connection.recv())
        try:
            for result in results:
                connection.send(result)
        except Exception as error:
            connection.send(_plain(error))
        else:
            connection.send(_END)


if __name__ == "__main__":
    with contextlib.suppress(EOFError, OSError):  # the parent has gone
        _serve(Connection(int(sys.argv[1])))

"""Holds the loaded models in this process, or in one that can die without taking the run with it."""

import contextlib
import math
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

import psutil

from gguf_loader.errors import BadInput
from runtime.errors import LastingFailure, RunFailure, describe

if TYPE_CHECKING:
    from runtime.runs.loaded_models import LoadedModels

_INTERRUPT, _END = signal.SIGUSR1, Ellipsis
_POLL_SECONDS = 0.25
_STOPPED_SECONDS = 5  # a worker that stays stopped this long is replaced
_SLOWDOWN = 10  # a worker may always be silent this many times as long as it has been before


class Worker(Protocol):
    def call(self, method: str, argument: Any, silence_limit: float = math.inf) -> Iterator[Any]:
        """A method of `LoadedModels`, or `apply` with a function and its arguments.

        The results must be taken to their end, or the worker closed. A worker process that is silent for more than
        `silence_limit` seconds counts as hung.
        """

    def interrupt(self) -> None: ...

    def close(self) -> None: ...


class LocalWorker:
    @cached_property
    def _loaded(self) -> "LoadedModels":
        from runtime.runs.loaded_models import LoadedModels  # it imports torch, which takes seconds

        return LoadedModels()

    def call(self, method: str, argument: Any, silence_limit: float = math.inf) -> Iterator[Any]:
        if method == "apply":
            yield argument[0](*argument[1:])
        else:
            yield from getattr(self._loaded, method)(argument)

    def interrupt(self) -> None:
        if "_loaded" in vars(self):
            self._loaded.interrupt()

    def close(self) -> None:
        vars(self).pop("_loaded", None)


def _ignore_signals() -> None:
    """These signals can reach the whole process group, and it is the parent that decides what they mean."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, _INTERRUPT):
        signal.signal(number, signal.SIG_IGN)


class Hang(RunFailure):
    pass


class RemoteWorker:
    def __init__(self, patience: float | None = None) -> None:
        """`patience`, in seconds, replaces the silence limit of every call."""
        self._connection, theirs = Pipe()
        self._patience, self._longest_silence = patience, 0.0
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                preexec_fn=_ignore_signals,
            )

    def call(self, method: str, argument: Any, silence_limit: float = math.inf) -> Iterator[Any]:
        try:
            self._connection.send((method, argument))
            while (result := self._receive(silence_limit)) is not _END:
                if isinstance(result, Exception):
                    raise result
                yield result
        except (EOFError, OSError) as error:
            self.close()
            code = self._process.returncode
            ending = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            raise RunFailure(f"the worker process died ({ending})") from error

    def _receive(self, silence_limit: float) -> Any:
        """Time is counted in polls, so that it stands still while Ctrl-Z or a suspend holds this process too."""
        limit = self._patience or max(silence_limit, _SLOWDOWN * self._longest_silence)
        silent = stopped = 0.0
        while not self._connection.poll(_POLL_SECONDS):
            silent += _POLL_SECONDS
            is_stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
            stopped = stopped + _POLL_SECONDS if is_stopped else 0
            if stopped >= _STOPPED_SECONDS:
                raise Hang("the worker process was stopped by a signal")
            if silent >= limit:
                raise Hang(f"the worker process was silent for {limit:g} seconds")
        if silence_limit < math.inf:  # a load takes its own time
            self._longest_silence = max(self._longest_silence, silent)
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

"""Carries messages to a `Service` in this process, or in one that can die without taking the run with it."""

import contextlib
import gc
import importlib
import math
import os
import pickle
import signal
import struct
import subprocess
import sys
import threading
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from socket import SO_RCVTIMEO, SOL_SOCKET, socket
from typing import Protocol

import psutil

from longdraft.gguf_loader.progress import Notice, Progress, listen, publish
from longdraft.runtime.errors import RunFailure, plain_error
from longdraft.runtime.generation.events import Failed
from longdraft.runtime.kv_cache import prefix_files
from longdraft.runtime.worker import process as worker_process
from longdraft.runtime.worker.protocol import Fatal, FromWorker, Quit, Reports, ToWorker
from longdraft.runtime.worker.service import Service

_NEEDED_BY_A_LOAD = "longdraft.runtime.worker.loaded_models", "longdraft.runtime.backends.cpu.backend"
_POLL_SECONDS = 0.25
_WRITING_SECONDS = 60  # that a worker may take to finish its writes
_STOPPED_SECONDS = 5  # a worker that stays stopped this long is replaced
_SLOWDOWN = 10  # a worker may always be silent this many times as long as it has been before


class Worker(Protocol):
    @property
    def is_alive(self) -> bool: ...

    def send(self, message: ToWorker) -> None:
        """It returns at once. A signal handler may call it."""

    def receive(self, silence_limit: float = math.inf, wake: socket | None = None) -> FromWorker:
        """A fatal error is raised. A worker process that is silent for `silence_limit` seconds counts as hung.

        If `wake` becomes readable first, the answer is empty `Reports`.
        """

    def finish_writes(self) -> None:
        """Only `close` may follow."""

    def close(self) -> None: ...


class LocalWorker:
    """It works only while its caller waits for a message."""

    is_alive = True

    def __init__(self) -> None:
        self._service = Service()
        self._answers: Iterator[FromWorker] = iter(())

    def send(self, message: ToWorker) -> None:
        self._service.post(message)

    def receive(self, silence_limit: float = math.inf, wake: socket | None = None) -> FromWorker:
        while (answer := next(self._answers, None)) is None:
            self._answers = self._service.work()
        return answer

    def finish_writes(self) -> None:
        prefix_files.writer.finish()

    def close(self) -> None:
        self._service = Service()  # this frees the models
        self._answers = iter(())


class Hang(RunFailure):
    pass


def _limit_reads(connection: Connection, seconds: int) -> None:
    """A read that gets no byte for so long raises BlockingIOError."""
    with socket(fileno=os.dup(connection.fileno())) as copy:
        copy.setsockopt(SOL_SOCKET, SO_RCVTIMEO, struct.pack("ll", seconds, 0))


class RemoteWorker:
    def __init__(self, patience: float | None = None) -> None:
        """`patience`, in seconds, replaces every silence limit."""
        self._process, self._connection = worker_process.take()
        self._patience = patience
        self._longest_silence = 0.0
        self._silent = self._stopped = 0.0  # seconds, since its last message
        self._progress: dict[str, Progress] = {}  # the latest of each label
        self._closing = threading.RLock()  # Two threads may close it, and the second would close a reused descriptor.
        self._outbox = SimpleQueue[bytes | None]()
        self._sender = threading.Thread(target=self._send_messages, daemon=True)
        self._sender.start()
        _limit_reads(self._connection, _STOPPED_SECONDS)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: ToWorker) -> None:
        self._outbox.put(pickle.dumps(message))

    def _send_messages(self) -> None:
        """This has a thread of its own, since a stopped worker blocks a long message."""
        with contextlib.suppress(OSError):  # the worker has died, which `receive` will report
            while message := self._outbox.get():
                self._connection.send_bytes(message)

    def receive(self, silence_limit: float = math.inf, wake: socket | None = None) -> FromWorker:
        try:
            answer = self._next_answer(silence_limit, wake)
        except BlockingIOError as error:
            raise Hang("the worker process stopped in the middle of a message") from error
        except (EOFError, OSError) as error:
            self.close()
            code = self._process.returncode
            ending = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            raise RunFailure(f"the worker process died ({ending})") from error
        if isinstance(answer, Fatal):
            raise answer.error
        return answer

    def _next_answer(self, silence_limit: float, wake: socket | None) -> FromWorker:
        while self._wait(silence_limit, wake):
            message: FromWorker | Progress | Notice = self._connection.recv()
            if not isinstance(message, Progress | Notice):
                return message
            if isinstance(message, Progress):
                self._progress[message.label] = message
            publish(message)
        return Reports([])

    def _wait(self, silence_limit: float, wake: socket | None) -> bool:
        """Return whether a message has come.

        Time is counted in polls, so that it stands still while Ctrl-Z or a suspend holds this process too.
        """
        limit = self._patience or max(silence_limit, _SLOWDOWN * self._longest_silence)
        while not (ready := wait([self._connection, wake] if wake else [self._connection], _POLL_SECONDS)):
            self._silent += _POLL_SECONDS
            is_stopped = psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED
            self._stopped = self._stopped + _POLL_SECONDS if is_stopped else 0
            if self._stopped >= _STOPPED_SECONDS:
                raise Hang("the worker process was stopped by a signal")
            if self._silent >= limit:
                raise Hang(f"the worker process was silent for {limit:g} seconds")
        if self._connection not in ready:
            return False
        if silence_limit < math.inf:
            self._longest_silence = max(self._longest_silence, self._silent)
        self._silent = self._stopped = 0
        return True

    def finish_writes(self) -> None:
        self.send(Quit())
        with contextlib.suppress(subprocess.TimeoutExpired, psutil.Error):
            if psutil.Process(self._process.pid).status() != psutil.STATUS_STOPPED:
                self._process.wait(_WRITING_SECONDS)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._outbox.put(None)
        self._sender.join()
        with self._closing:
            self._connection.close()
        for event in self._progress.values():
            publish(event._replace(is_over=True))


def _picklable(answer: FromWorker) -> FromWorker:
    if not isinstance(answer, Reports):
        return answer
    reports = [(id_, Failed(plain_error(x.error)) if isinstance(x, Failed) else x) for id_, x in answer.reports]
    return Reports(reports, answer.usage)


def _read_messages(connection: Connection, service: Service) -> None:
    """This has a thread of its own, so that a cancel, or the parent's end, is seen during a step."""
    try:
        while not isinstance(message := connection.recv(), Quit):
            service.post(message)
        prefix_files.writer.finish()
    except (EOFError, OSError):  # the parent has gone
        pass
    except Exception:
        traceback.print_exc()
    os._exit(1)


def _serve(connection: Connection) -> None:
    service, sending = Service(), threading.Lock()

    def send(message: FromWorker | Progress | Notice) -> None:
        with sending:  # other threads report progress
            connection.send(message)

    listen(send)
    threading.Thread(target=_read_messages, args=(connection, service), daemon=True).start()
    with contextlib.suppress(Exception):  # The load that needs a module reports its failure.
        for module in _NEEDED_BY_A_LOAD:
            importlib.import_module(module)
    while True:
        try:
            for answer in service.work():
                send(_picklable(answer))
        except Exception as error:
            send(Fatal(plain_error(error)))


if __name__ == "__main__":
    gc.set_threshold(50_000)  # as in the command's own process
    with contextlib.suppress(EOFError, OSError):  # the parent has gone
        _serve(Connection(int(sys.argv[1])))

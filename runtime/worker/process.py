"""Starts a worker's process. This module has no slow imports, so a command can use it before its own imports."""

import atexit
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from typing import NamedTuple


class WorkerProcess(NamedTuple):
    process: subprocess.Popen[bytes]
    connection: Connection


_started_early: list[WorkerProcess] = []
# These can reach the whole process group, and it is the parent that decides what they mean.
_BLOCKED_IN_THE_WORKER = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def _environment() -> dict[str, str]:
    """OpenBLAS's threads would spin after numpy's import, and no step uses them."""
    return {"OPENBLAS_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))}


def _start() -> WorkerProcess:
    ours, theirs = Pipe()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_IN_THE_WORKER)  # a child inherits its thread's mask
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "longdraft.runtime.worker.transport", str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            env=_environment(),
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        theirs.close()
    return WorkerProcess(process, ours)


def start_early() -> None:
    """The worker does its imports while the command does its own. If nothing takes it, it ends with the command."""
    _started_early.append(_start())
    atexit.register(_end_unused)


def _end_unused() -> None:
    for process, _ in _started_early:
        process.kill()
        process.wait()


def take() -> WorkerProcess:
    return _started_early.pop() if _started_early else _start()

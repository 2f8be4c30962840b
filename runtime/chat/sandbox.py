"""Sends jobs to sandbox processes. Each stays for the next job, and is replaced if a job kills it."""

import atexit
import contextlib
import json
import signal
import subprocess
import sys
import threading
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

SECONDS = 2  # of processor time for a job, unless its caller allows more
_WALL_FACTOR = 15  # on a busy machine, a job may take this many times its processor time
_BYTES = 512 << 20
_MOST_PROCESSES = 8  # one is started only while all the others are busy


class SandboxError(Exception):
    """The job has failed. The message is a clause, such as "it needed more than 512 MiB"."""


class SandboxTimeout(SandboxError):
    pass


class _Process:
    """It starts with its first job."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def exchange(self, message: bytes, wall_seconds: int) -> tuple[bytes, int | None]:
        """Return the answer, or else the exit code of the process."""
        process = self._process = self._process or _start()
        assert process.stdin and process.stdout
        line = b""
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(message)
                process.stdin.flush()
            if not wait([process.stdout.fileno()], wall_seconds):
                raise SandboxTimeout(f"it did not end within {wall_seconds} seconds")
            line = process.stdout.readline()
            return line, None if line.endswith(b"\n") else process.wait()
        finally:
            if not line.endswith(b"\n"):
                self.close()

    def kill(self) -> None:
        """Any thread may call this."""
        if process := self._process:
            process.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with contextlib.suppress(OSError):
                process.communicate()
            process.wait()


class _Sandbox:
    def __init__(self) -> None:
        self._processes = [_Process() for _ in range(_MOST_PROCESSES)]
        self._idle = list(self._processes)  # the last one was used last, so its caches are warm
        self._vacancies = threading.Semaphore(_MOST_PROCESSES)
        self._is_ending = False

    def call(self, job: str, *arguments: Any, seconds: int = SECONDS) -> Any:
        """`job` names a function of `sandbox_process`. Any thread may call this."""
        message = json.dumps([job, arguments, seconds]).encode() + b"\n"
        with self._vacancies:
            process = self._idle.pop()
            try:
                line, code = process.exchange(message, _WALL_FACTOR * seconds)
                if code in (-signal.SIGKILL, -signal.SIGTERM) and not self._is_ending:  # the job is not to blame
                    line, code = process.exchange(message, _WALL_FACTOR * seconds)
            finally:
                self._idle.append(process)
        if code == -signal.SIGXCPU:
            raise SandboxTimeout(f"it ran for more than {seconds} seconds")
        if code is not None:
            raise SandboxError("it is too large or too deeply nested to be processed")
        answer = json.loads(line)
        if "error" in answer:
            raise SandboxError(answer["error"])
        return answer["result"]

    def close(self) -> None:
        """No job may be under way. A later job starts another process."""
        for process in self._processes:
            process.close()

    def end_jobs(self) -> None:
        """For a process that is ending, and must not wait for a long job."""
        self._is_ending = True
        for process in self._processes:
            process.kill()


def _start() -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("sandbox_process.py")
    return subprocess.Popen(
        [sys.executable, "-P", str(script), str(_BYTES)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is not for it. It ends when its stdin does.
    )


sandbox = _Sandbox()
atexit.register(sandbox.close)

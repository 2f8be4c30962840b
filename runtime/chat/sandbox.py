"""Sends jobs to the sandbox process, which stays for the next job and is replaced if one kills it."""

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

_SECONDS = 2  # of processor time for a job
_WALL_SECONDS = 30
_BYTES = 512 << 20


class SandboxError(Exception):
    """The job has failed. The message is a clause, such as "it needed more than 512 MiB"."""


class _Sandbox:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, job: str, *arguments: Any) -> Any:
        """`job` names a function of `sandbox_process`. Any thread may call this."""
        message = json.dumps([job, arguments]).encode() + b"\n"
        with self._lock:
            line, code = self._exchange(message)
            if code in (-signal.SIGKILL, -signal.SIGTERM):  # it was killed from outside, so the job is not to blame
                line, code = self._exchange(message)
        if code == -signal.SIGXCPU:
            raise SandboxError(f"it ran for more than {_SECONDS} seconds")
        if code is not None:
            raise SandboxError("it is too large or too deeply nested to be processed")
        answer = json.loads(line)
        if "error" in answer:
            raise SandboxError(answer["error"])
        return answer["result"]

    def close(self) -> int | None:
        """Return its exit code. A later job starts another process."""
        process, self._process = self._process, None
        if process:
            process.kill()
            with contextlib.suppress(OSError):
                process.communicate()
        return process.wait() if process else None

    def _exchange(self, message: bytes) -> tuple[bytes, int | None]:
        """Return the answer, or else the exit code of the process."""
        process = self._process = self._process or _start()
        assert process.stdin and process.stdout
        line = b""
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(message)
                process.stdin.flush()
            if not wait([process.stdout.fileno()], _WALL_SECONDS):
                raise SandboxError(f"it did not end within {_WALL_SECONDS} seconds")
            line = process.stdout.readline()
            return line, None if line.endswith(b"\n") else process.wait()
        finally:
            if not line.endswith(b"\n"):
                self.close()


def _start() -> subprocess.Popen[bytes]:
    script = Path(__file__).with_name("sandbox_process.py")
    return subprocess.Popen(
        [sys.executable, "-P", str(script), str(_SECONDS), str(_BYTES)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is not for it. It ends when its stdin does.
    )


sandbox = _Sandbox()
atexit.register(sandbox.close)

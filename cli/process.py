"""Makes the process behave well when its streams are closed or full, and when it is told to end."""

import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_STDIN, _STDOUT, _STDERR = 0, 1, 2
_is_ending = False
_ignores_termination = False


class _LossyFile(io.FileIO):
    """Notes that cannot be written are dropped. They are never worth the reply."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def guard_streams() -> None:
    """A closed stream gets /dev/null in its place. Otherwise the next file that we open would take its number."""
    for number in range(3):
        try:
            os.fstat(number)
        except OSError:
            # A closed stdout is opened for reading, so that writing the reply still fails, and says so.
            os.set_inheritable(os.open(os.devnull, os.O_WRONLY if number == _STDERR else os.O_RDONLY), True)
    if sys.stdin is None:
        sys.stdin = io.TextIOWrapper(io.FileIO(_STDIN, closefd=False))
    if sys.stdout is None:
        sys.stdout = io.TextIOWrapper(io.FileIO(_STDOUT, "w", closefd=False))
    encoding = sys.stderr.encoding if sys.stderr else None
    file = _LossyFile(_STDERR, "w", closefd=False)
    sys.stderr = io.TextIOWrapper(file, encoding, "backslashreplace", write_through=True)


def end_on_signals() -> None:
    """SIGTERM and SIGHUP act as Ctrl-C does. A signal that is ignored, as under nohup, stays ignored."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        global _is_ending
        _is_ending = True
        if _ignores_termination:
            return
        handler = signal.getsignal(signal.SIGINT)
        if not callable(handler):
            raise KeyboardInterrupt
        handler(signal.SIGINT, frame)

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)


@contextmanager
def on_ctrl_c(handler: Callable[[], object]) -> Iterator[None]:
    """Within this block, Ctrl-C calls `handler` instead of raising KeyboardInterrupt."""
    before = signal.signal(signal.SIGINT, lambda *_: handler())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def ignore_termination() -> None:
    """For a process that is already on its way out. Any thread may call this."""
    global _ignores_termination
    _ignores_termination = True


def is_ending() -> bool:
    """Whether SIGTERM or SIGHUP has come. A chat goes on after Ctrl-C, but not after these."""
    return _is_ending

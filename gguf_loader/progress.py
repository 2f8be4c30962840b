"""The progress of slow steps, such as loading weights. The command line draws it, and prints notices."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

_INTERVAL = 0.1  # seconds between two events of one step


class Progress(NamedTuple):
    label: str
    done: int
    total: int | None
    unit: str
    is_over: bool = False


class Notice(NamedTuple):
    """What a slow step has to tell the user."""

    text: str


_listener: Callable[[Progress | Notice], None] | None = None


def listen(listener: Callable[[Progress | Notice], None]) -> None:
    """The process has one listener."""
    global _listener
    _listener = listener


def publish(event: Progress | Notice) -> None:
    if _listener:
        _listener(event)


def announce(text: str) -> None:
    publish(Notice(text))


class Counter:
    def __init__(self, start: Progress) -> None:
        self._progress = start
        self._due = 0.0
        self._lock = threading.Lock()

    def add(self, count: int = 1) -> None:
        """Any thread may call this."""
        with self._lock:
            self._progress = self._progress._replace(done=self._progress.done + count)
            if time.monotonic() >= self._due:
                self._due = time.monotonic() + _INTERVAL
                publish(self._progress)


@contextmanager
def reporting(label: str, total: int | None, unit: str) -> Iterator[Counter]:
    start = Progress(label, 0, total, unit)
    publish(start)
    try:
        yield Counter(start)
    finally:
        publish(start._replace(is_over=True))

"""Notes for the user, and the progress of slow steps. The command prints them, and `LLM` logs them."""

import functools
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
    text: str
    is_note: bool  # Otherwise it only says what is going on.


Listener = Callable[[Progress | Notice], None]
_listener: Listener | None = None


def listen(listener: Listener | None) -> Listener | None:
    """The process has one listener. Return the one before."""
    global _listener
    before, _listener = _listener, listener
    return before


def publish(event: Progress | Notice) -> None:
    if _listener:
        _listener(event)


def note(text: str) -> None:
    publish(Notice(text, is_note=True))


def say(line: str) -> None:
    publish(Notice(line, is_note=False))


note_once = functools.cache(note)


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

"""Reads the terminal during a reply. What is typed or pasted is not echoed, and waits as the next message."""

import os
import re
import select
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

ANSWER_KEY, ANSWER_KEY_NAME = b"\x14", "Ctrl-T"

_QUIET_SECONDS = 0.05  # after which a paste is over
_ESCAPE_SEQUENCE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|O.)?")
_BACKSPACES = "\x7f\b"


class TypeAhead:
    def __init__(self) -> None:
        self._typed = bytearray()

    @contextmanager
    def reading(self, answer_now: Callable[[], object]) -> Iterator[None]:
        """Another thread calls `answer_now` for its key, or for /answer on a line of its own. Ctrl-C works as ever."""
        terminal, (ended, end) = sys.stdin.fileno(), os.pipe()
        before = termios.tcgetattr(terminal)
        tty.setcbreak(terminal, termios.TCSANOW)
        thread = threading.Thread(target=self._read, args=(terminal, ended, answer_now), daemon=True)
        thread.start()
        try:
            yield
        finally:
            os.close(end)
            thread.join()
            os.close(ended)
            with suppress(termios.error):  # the terminal may have been closed
                termios.tcsetattr(terminal, termios.TCSANOW, before)

    def take(self) -> str:
        """The text for the editor. One of several lines is a message, even if it starts with a slash."""
        characters: list[str] = []
        typed, self._typed = self._typed.decode(errors="replace"), bytearray()
        for character in re.sub(r"\r\n?", "\n", _ESCAPE_SEQUENCE.sub("", typed)):
            if character in _BACKSPACES:
                del characters[-1:]
            elif character >= " " or character in "\n\t":
                characters.append(character)
        text = "".join(characters).strip("\n")
        return f"/{text.lstrip()}" if "\n" in text and text.lstrip().startswith("/") else text

    def _read(self, terminal: int, ended: int, answer_now: Callable[[], object]) -> None:
        with suppress(OSError):
            while self._has_input(terminal, ended) and (data := os.read(terminal, 1 << 16)):
                self._typed += data.replace(ANSWER_KEY, b"")
                is_command = self._typed in (b"/answer\n", b"/answer\r")
                if is_command:
                    self._typed.clear()
                if is_command or ANSWER_KEY in data:
                    answer_now()

    def _has_input(self, terminal: int, ended: int) -> bool:
        """Once the reply has ended, it waits only for the rest of a paste. The editor would run that line by line."""
        if terminal in select.select([terminal, ended], [], [])[0]:
            return True
        return bool(self._typed and select.select([terminal], [], [], _QUIET_SECONDS)[0])

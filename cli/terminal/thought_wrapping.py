"""Breaks the lines of a streaming thought between words."""

import re
from collections.abc import Callable

from longdraft.cli.terminal.markdown.inline import PLAIN
from longdraft.cli.terminal.markdown.wrapping import WIDE, Wrapped

_UNFINISHED_WORD = re.compile(rf"[^\S\n]*[^\s{WIDE}]*\Z")
_LONGEST_HELD = 80  # characters


class ThoughtWrapping:
    def __init__(self, width: Callable[[], int]) -> None:
        self._width = width
        self._line = Wrapped(width, 0, "")
        self._held = ""

    def push(self, text: str, is_last: bool = False) -> str:
        """Return what to write. The last word waits until it is whole."""
        text = self._held + text
        unfinished = _UNFINISHED_WORD.search(text, max(len(text) - _LONGEST_HELD, 0))
        assert unfinished
        cut = len(text) if is_last or len(unfinished[0]) == _LONGEST_HELD else unfinished.start()
        first, *others = text[:cut].split("\n")
        self._held, written = text[cut:], self._line.add([(first, PLAIN)])
        for line in others:
            self._line = Wrapped(self._width, 0, "")
            written += "\n" + self._line.add([(line, PLAIN)])
        return written

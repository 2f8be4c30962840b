"""Wraps styled text at spaces, word by word. A word that has been written is never moved."""

import re
from collections.abc import Callable
from itertools import groupby

from rich.cells import cell_len

from longdraft.cli.terminal.markdown.inline import Span, styled

WIDE = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uff60"  # Chinese and Japanese have no spaces, and may wrap anywhere
_WORD = re.compile(rf"(\s*)([{WIDE}]|[^\s{WIDE}]+)")
_WIDE_START = re.compile(f"[{WIDE}]")


class Wrapped:
    """One line of the source, which may take several rows."""

    def __init__(self, width: Callable[[], int], column: int, continuation: str) -> None:
        """The text starts at `column`. Each later row starts with `continuation`, which is as wide."""
        self._width = width
        self._column = self._margin = column
        self._continuation = continuation

    def add(self, spans: list[Span]) -> str:
        """Return what to write."""
        plain = "".join(text for text, _ in spans)
        styles = [style for text, style in spans for _ in text]
        width, out = self._width(), []
        for match in _WORD.finditer(plain):
            start, (space, word) = match.start(), match.groups()
            may_wrap = (space or _WIDE_START.match(word)) and self._column > self._margin
            if may_wrap and self._column + cell_len(match[0]) > width:
                has_room = self._margin < width // 2
                out.append("\n" + self._continuation if has_room else "\n")
                start, self._column = match.start(2), self._margin if has_room else 0
            self._column += cell_len(plain[start : match.end()])
            for style, indices in groupby(range(start, match.end()), styles.__getitem__):
                out.append(styled("".join(plain[index] for index in indices), style))
        return "".join(out)

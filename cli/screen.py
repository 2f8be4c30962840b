"""Shows a reply as it streams: the answer on stdout, and thoughts on stderr."""

import os
import sys

from cli.messages import defused, note, write
from runtime.chat.reply_parser import Piece, Text
from runtime.chat.tool_calls import BadCall


def _shown(text: str) -> str:
    """A carriage return would let a reply write over itself."""
    return defused(text.replace("\r", ""))


class Screen:
    def __init__(self) -> None:
        self._on_terminal = sys.stdout.isatty()
        self._dims = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
        self._thought_is_open = self._line_is_open = False
        self._faults: list[str] = []

    def show(self, piece: Piece) -> None:
        if isinstance(piece, BadCall):
            self._faults.append(piece.error)
        elif isinstance(piece, Text) and piece.kind == "thought":
            self._thought_is_open = True
            self._aside(f"\x1b[2m{_shown(piece.text)}\x1b[0m" if self._dims else _shown(piece.text))
        elif isinstance(piece, Text):
            self._close_thought("\n\n")
            self._line_is_open = not piece.text.endswith("\n")
            write(_shown(piece.text) if self._on_terminal else piece.text)

    def make_room(self) -> None:
        """For a line on stderr. The answer itself gets no newline."""
        self._close_thought("\n")
        if self._on_terminal and self._line_is_open:
            self._aside("\n")
            self._line_is_open = False

    def close(self) -> None:
        self._close_thought("\n")
        if self._on_terminal and self._line_is_open:
            write("\n")
        for fault in self._faults:
            note(f"a tool call cannot be used: {fault}")

    def _close_thought(self, ending: str) -> None:
        if self._thought_is_open:
            self._aside(ending)
        self._thought_is_open = False

    def _aside(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)

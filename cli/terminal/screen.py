"""Shows a reply as it streams: the answer on stdout, and thoughts on stderr."""

import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from glob import glob
from typing import TYPE_CHECKING

from longdraft.cli.terminal.messages import note, stderr_columns, write
from longdraft.runtime.chat.reply_parser import Piece, Text
from longdraft.runtime.chat.tool_calls import BadCall
from longdraft.runtime.wording import defused

if TYPE_CHECKING:
    from longdraft.cli.terminal.thought_wrapping import ThoughtWrapping


def _shown(text: str) -> str:
    """A carriage return would let a reply write over itself."""
    return defused(text.replace("\r", ""))


def _is_piped_to_a_program() -> bool:
    """Whether stdout is another program's stdin. That program may print the text, as `tee` does."""
    own = os.fstat(sys.stdout.fileno())
    for path in glob("/proc/[0-9]*/fd/0") if stat.S_ISFIFO(own.st_mode) else ():
        with suppress(OSError):
            if os.path.samestat(own, os.stat(path)):
                return True
    return False


def shares_a_stream() -> bool:
    """Whether the answer and the notes end up in one place."""
    if os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()) or sys.stdout.isatty():
        return True
    return sys.stderr.isatty() and _is_piped_to_a_program()


class Screen:
    def __init__(self, close_bars: Callable[[], None], markdown: bool = False, ends_line: bool = False) -> None:
        """With `ends_line`, the answer gets a final newline even if stdout is not a terminal."""
        self._close_bars = close_bars
        self._on_terminal = sys.stdout.isatty()
        self._is_shared = shares_a_stream()
        self._ends_line = ends_line
        self._dims = sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._thought_is_open = self._line_is_open = False
        self._faults: list[str] = []
        self._wrapping: ThoughtWrapping | None = None  # of the open thought, on a terminal
        self._markdown = None
        if markdown and self._on_terminal and os.environ.get("TERM") != "dumb":
            from longdraft.cli.terminal.markdown.stream import MarkdownStream  # it imports Rich

            self._markdown = MarkdownStream(write, lambda: os.get_terminal_size().columns or 80)

    @property
    def hides_text(self) -> bool:
        """Whether what now streams goes elsewhere than the notes."""
        return not (self._is_shared or self._thought_is_open)

    def show(self, piece: Piece) -> None:
        if isinstance(piece, BadCall):
            self._faults.append(piece.error)
        elif isinstance(piece, Text) and piece.kind == "thought":
            self._close_bars()
            self._end_markdown()
            if not self._thought_is_open and sys.stderr.isatty():
                from longdraft.cli.terminal.thought_wrapping import ThoughtWrapping  # it imports Rich

                self._wrapping = ThoughtWrapping(stderr_columns)
            self._thought_is_open = True
            self._show_thought(_shown(piece.text))
        elif isinstance(piece, Text):
            self._close_thought("\n\n")
            if self._markdown and piece.kind == "answer":
                self._markdown.feed(_shown(piece.text))
                return
            self._end_markdown()
            self._line_is_open = not piece.text.endswith("\n")
            write(_shown(piece.text) if self._on_terminal else piece.text)

    def make_room(self) -> None:
        """For a line on stderr. The answer itself gets no newline."""
        self._close_thought("\n")
        self._end_markdown()
        if self._is_shared and self._line_is_open:
            self._aside("\n")
            self._line_is_open = False

    def close(self) -> None:
        self._close_thought("\n")
        if self._line_is_open if self._on_terminal else self._ends_line:
            write("\n")
            self._line_is_open = False
        self.make_room()
        for fault in self._faults:
            note(f"a tool call cannot be used: {fault}")

    def _end_markdown(self) -> None:
        if self._markdown:
            self._markdown.flush()

    def _show_thought(self, text: str, is_last: bool = False) -> None:
        if text := self._wrapping.push(text, is_last) if self._wrapping else text:
            self._aside(f"\x1b[2m{text}\x1b[0m" if self._dims else text)

    def _close_thought(self, ending: str) -> None:
        if self._thought_is_open:
            self._show_thought("", is_last=True)
            self._aside(ending)
        self._thought_is_open = False

    def _aside(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)

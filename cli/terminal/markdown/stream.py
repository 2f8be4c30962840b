"""Finds the blocks of streaming Markdown: headings, lists, quotes, code and tables.

The cursor never moves up, and nothing is erased. So nothing flickers, the scroll-back stays whole, and a token costs
the same however long the reply is. In return, text waits until its look is known: bold text waits for its closing
marker, and a table for its last row.
"""

import re
from collections.abc import Callable

from rich.cells import cell_len
from rich.style import Style

from longdraft.cli.terminal.markdown.code import CodeBlock
from longdraft.cli.terminal.markdown.inline import DIM, PLAIN, parse, styled
from longdraft.cli.terminal.markdown.table import drawn_table
from longdraft.cli.terminal.markdown.wrapping import WIDE, Wrapped

_LONGEST_WAIT = 200  # characters that may wait for a closing marker
_LONGEST_ROW = 2000  # characters of a table's row
_MOST_ROWS = 60  # of a table, that may wait for its end
_HEADING = Style(bold=True, color="magenta")

_ONLY_MARKERS = re.compile(r"[\s#>*+\-_`~\d.)]{0,80}")
_WHOLE_LINE_NEEDED = re.compile(r"\s*(?:```|~~~|\|)")
_FENCE = re.compile(r"\s*(`{3,}|~{3,})\s*([^`]*)")
_RULE = re.compile(r"\s*([-*_])(?: *\1){2,}\s*")
_PREFIX = re.compile(r"( *)((?:> ?)*)(?:(#{1,6}) +|([-*+]) +|(\d{1,9}[.)]) +)?")
_LAST_BREAK = re.compile(rf"(?s).*(?:\S(?=\s)|[{WIDE}])")


class MarkdownStream:
    def __init__(self, write: Callable[[str], None], width: Callable[[], int]) -> None:
        self._write, self._width = write, width
        self._out: list[str] = []
        self._waiting = ""  # the current line's text that is not drawn yet. In code, it is the whole line.
        self._line: Wrapped | None = None  # once the line is known to be prose
        self._style = PLAIN  # of that line
        self._tried = 0  # how much of `_waiting` had an open marker when it was last parsed
        self._code: CodeBlock | None = None
        self._table: list[str] = []

    def feed(self, text: str) -> None:
        """The text must hold no control characters but newlines and tabs."""
        *ends, rest = text.replace("\t", "    ").split("\n")
        for end in ends:
            self._waiting += end
            self._end_line()
        self._waiting += rest
        self._show_partial_line()
        self._send()

    def flush(self) -> None:
        """Show all that waits, and leave the cursor at the start of a row."""
        if self._waiting or self._line:
            self._end_line()
        self._end_table()
        self._send()

    def _send(self) -> None:
        if text := "".join(self._out):
            self._write(text)
        self._out = []

    def _show_partial_line(self) -> None:
        if self._code:
            if not _ONLY_MARKERS.fullmatch(self._waiting):  # else it may be the closing fence
                self._out.append(self._code.preview(self._waiting))
            return
        if not self._line:
            is_undecided = _ONLY_MARKERS.fullmatch(self._waiting) or _WHOLE_LINE_NEEDED.match(self._waiting)
            if is_undecided and len(self._waiting) < _LONGEST_ROW:
                return
            self._end_table()
            self._begin_prose()
        match = _LAST_BREAK.match(self._waiting)
        end = match.end() if match else 0
        if len(self._waiting) > _LONGEST_WAIT:
            self._show_prose(end or len(self._waiting), may_wait=False)
        elif end > self._tried:
            self._show_prose(end, may_wait=True)

    def _end_line(self) -> None:
        line = self._waiting
        if self._line:
            self._end_prose()
        elif self._code:
            is_closing = line.strip().startswith(self._code.fence) and not line.strip().strip(self._code.fence[0])
            if is_closing:
                self._code = None
            else:
                self._out.append(self._code.finish(line))
        elif line.lstrip().startswith("|"):
            self._add_table_row(line)
        else:
            self._end_table()
            self._show_whole_line(line)
        self._waiting = ""

    def _show_whole_line(self, line: str) -> None:
        if fence := _FENCE.fullmatch(line):
            self._code = CodeBlock(fence[1], fence[2].partition(" ")[0], self._width)
            self._out.append(f"{styled(fence[2], DIM)}\n" if fence[2] else "")
        elif _RULE.fullmatch(line):
            self._out.append(styled("─" * min(self._width(), 40), DIM) + "\n")
        else:
            self._waiting = line
            self._begin_prose()
            self._end_prose()

    def _begin_prose(self) -> None:
        prefix = _PREFIX.match(self._waiting)
        assert prefix
        indent, quotes, heading, bullet, number = prefix.groups()
        bars, marker = "│ " * quotes.count(">"), "• " if bullet else f"{number} " if number else ""
        margin = indent + styled(bars, DIM)
        self._out.append(margin + marker)
        self._line = Wrapped(self._width, cell_len(indent + bars + marker), margin + " " * len(marker))
        self._style = _HEADING if heading else PLAIN
        self._waiting = self._waiting[prefix.end() :]

    def _show_prose(self, end: int, may_wait: bool) -> None:
        assert self._line
        spans, is_open = parse(self._waiting[:end], self._style)
        if is_open and may_wait:
            self._tried = end
        else:
            self._out.append(self._line.add(spans))
            self._waiting, self._tried = self._waiting[end:], 0

    def _end_prose(self) -> None:
        self._show_prose(len(self._waiting), may_wait=False)
        self._out.append("\n")
        self._line = None

    def _add_table_row(self, line: str) -> None:
        """A long table is drawn in parts, each under the header."""
        if len(self._table) >= _MOST_ROWS:
            header = self._table[:2]
            if self._end_table():
                self._table = header
        self._table.append(line)

    def _end_table(self) -> bool:
        """Return whether the rows were drawn as a table."""
        rows, self._table = self._table, []
        drawn = drawn_table(rows, self._width())
        self._out.append(drawn or "".join(f"{row}\n" for row in rows))
        return bool(drawn)

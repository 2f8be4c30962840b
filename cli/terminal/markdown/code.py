"""Highlights a fenced block of code, line by line."""

from collections.abc import Callable

from pygments.lexers import TextLexer, get_lexer_by_name
from pygments.token import Comment, String
from pygments.util import ClassNotFound
from rich.cells import cell_len
from rich.syntax import Syntax

from longdraft.cli.terminal.markdown.inline import styled

_THEME = Syntax.get_theme("ansi_dark")  # the terminal's own colours
_LONGEST_LINE = 500  # characters. A longer one streams without colours.


class CodeBlock:
    def __init__(self, fence: str, language: str, width: Callable[[], int]) -> None:
        self.fence = fence
        self._width = width
        try:
            self._lexer = get_lexer_by_name(language)
        except ClassNotFound:
            self._lexer = TextLexer()
        self._opening = ""  # the line that began a string or a comment which has not ended yet
        self._shown = ""  # the start of the current line, which has been written without colours

    def preview(self, line: str) -> str:
        """Return what to write of an unfinished line. What would leave its row waits for the line's end."""
        if len(line) <= _LONGEST_LINE and cell_len(line) >= self._width():
            return ""
        fresh, self._shown = line[len(self._shown) :], line
        return fresh

    def finish(self, line: str) -> str:
        """Return what to write of a whole line. Its colours replace the preview, if that is within one row."""
        shown, self._shown = self._shown, ""
        if len(line) > _LONGEST_LINE or cell_len(shown) >= self._width():
            return line[len(shown) :] + "\n"
        return "\r" * bool(shown) + self._highlighted(line) + "\n"

    def _highlighted(self, line: str) -> str:
        source, out = f"{self._opening}{line}\n", []
        position, start, end = 0, len(self._opening), len(source) - 1
        kind = None
        for _, kind, text in self._lexer.get_tokens_unprocessed(source):
            visible = source[max(position, start) : min(position + len(text), end)]
            out.append(styled(visible, _THEME.get_style_for_token(kind)))
            position += len(text)
        is_open = kind is not None and (kind in String or kind in Comment.Multiline)
        self._opening = (self._opening or f"{line}\n") if is_open else ""
        return "".join(out) + source[max(position, start) : end]

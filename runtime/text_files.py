"""Text and JSON, as they are typed after a flag or saved in a file."""

import mimetypes
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.strict_json import parse_json

MAX_CHARACTERS = 1 << 24
STANDARD_STREAM = Path("-")
_PIECE = 1 << 16

_PIPE, _NOT_TEXT = "Standard input", "{} is not UTF-8 text. If it is UTF-16 or a Windows code page, save it as UTF-8."
_ESCAPE = re.compile(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""")


def file_or_stdin(path: Path | None) -> Path | None:
    """The name `-` means standard input, for which the readers here take None."""
    return None if path == STANDARD_STREAM else path


def typed_text(flag: str, text: str, escapes: bool) -> str:
    data = text.encode(errors="surrogateescape")
    if escapes:
        data = _ESCAPE.sub(lambda match: match[0].decode("unicode_escape").encode("latin-1"), data)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise BadInput(f"The text of {flag} is not valid UTF-8 at byte {error.start}.") from error


def _other_kind(origin: object) -> str | None:
    """The message for a file that is no text, if its name says that it is a PDF, an image or the like."""
    kind = mimetypes.guess_type(origin)[0] or "" if isinstance(origin, Path) else ""
    if kind == "application/pdf":
        return f"{origin} is a PDF, and not UTF-8 text. Extract its text first, for example with pdftotext."
    if kind.startswith(("image/", "audio/", "video/")):
        return f"{origin} has the type {kind}, and is not UTF-8 text. longdraft reads only text."
    return None


@contextmanager
def _opened(flag: str | None, path: Path | None, errors: str = "strict") -> Iterator[TextIO]:
    try:
        with open(path or sys.stdin.fileno(), encoding="utf-8-sig", errors=errors, closefd=bool(path)) as file:
            yield file
    except UnicodeError as error:
        raise BadInput(_other_kind(path) or _NOT_TEXT.format(path or _PIPE)) from error
    except OSError as error:
        advice = f" Check the path after {flag}." if flag else ""
        raise BadInput(f"Cannot read {path or _PIPE}: {error.strerror}.{advice}") from error


def _check(piece: str, length: int, origin: object, limit: int) -> None:
    if "\0" in piece:
        raise BadInput(
            _other_kind(origin)
            or f"{origin} is not UTF-8 text: it holds a zero byte. It is a binary file, or UTF-16; save it as UTF-8."
        )
    if length > limit:
        raise BadInput(f"{origin} is longer than the limit of {limit:,} characters. Shorten it.")


def _checked(text: str, origin: object, limit: int) -> str:
    _check(text, len(text), origin, limit)
    return text.removesuffix("\n")


def read_text(flag: str | None, path: Path | None, limit: int = MAX_CHARACTERS) -> str:
    """A file's text, or standard input's, without one final newline."""
    with _opened(flag, path) as file:
        # One read of `limit` characters would allocate room for them all, however short the file.
        pieces = islice(iter(partial(file.read, _PIECE), ""), limit // _PIECE + 1)
        return _checked("".join(pieces), path or _PIPE, limit)


def copy_text(flag: str, path: Path | None, limit: int, copy: TextIO) -> None:
    """As `read_text`, for text that need not fit in memory."""
    with _opened(flag, path) as file:
        length = 0
        while piece := file.read(_PIECE):
            length += len(piece)
            _check(piece, length, path or _PIPE, limit)
            copy.write(piece)


def piped_lines() -> Iterator[str]:
    """Bytes that are not UTF-8 are kept as surrogates, so that only their own line need be refused."""
    with _opened("<", None, "surrogateescape") as file:
        while line := file.readline(MAX_CHARACTERS + 1):
            yield _checked(line, "A line of standard input", MAX_CHARACTERS)


def as_json(origin: object, text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise BadInput(f"{origin} is not valid JSON: {error}.") from error


def read_json(flag: str, path: Path) -> Any:
    return as_json(path, read_text(flag, path))

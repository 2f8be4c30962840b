"""Text and JSON, as they are typed after a flag or saved in a file."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from gguf_loader.errors import BadInput
from runtime.chat.strict_json import parse_json

MAX_CHARACTERS = 1 << 24

_ESCAPE = re.compile(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""")


def typed_text(flag: str, text: str, escapes: bool) -> str:
    data = os.fsencode(text)
    if escapes:
        data = _ESCAPE.sub(lambda match: match[0].decode("unicode_escape").encode("latin-1"), data)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise BadInput(f"The text after {flag} is not valid UTF-8 at byte {error.start}.") from error


def read_text(flag: str, path: Path | None) -> str:
    """A file's text, or standard input's, without one final newline."""
    name = path or "Standard input"
    not_text = BadInput(f"{name} is not UTF-8 text. If it is UTF-16 or a Windows code page, save it as UTF-8.")
    try:
        with open(path or sys.stdin.fileno(), encoding="utf-8-sig", closefd=bool(path)) as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeError as error:
        raise not_text from error
    except OSError as error:
        raise BadInput(f"Cannot read {name}: {error.strerror}. Check the path after {flag}.") from error
    if "\0" in text:
        raise not_text
    if len(text) > MAX_CHARACTERS:
        raise BadInput(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    return text.removesuffix("\n")


def as_json(origin: object, text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise BadInput(f"{origin} is not valid JSON: {error}.") from error


def read_json(flag: str, path: Path) -> Any:
    return as_json(path, read_text(flag, path))

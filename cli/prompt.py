"""Gets the prompt's text from flags, a file or a pipe."""

import os
import re
import sys

from cli.flags import PromptFlags
from gguf_loader.errors import BadInput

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


def read_prompt(flags: PromptFlags) -> str:
    if flags.prompt is not None:
        return typed_text("-p", flags.prompt, not flags.no_escape)
    if flags.file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise BadInput("There is no prompt. Give text with -p, with -f or on standard input.")
    name = flags.file or "Standard input"
    not_text = BadInput(f"{name} is not UTF-8 text. If it is UTF-16 or a Windows code page, save it as UTF-8.")
    try:
        with open(flags.file or sys.stdin.fileno(), encoding="utf-8-sig", closefd=bool(flags.file)) as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeError as error:
        raise not_text from error
    except OSError as error:
        raise BadInput(f"Cannot read {name}: {error.strerror}. Check the path after -f.") from error
    if "\0" in text:
        raise not_text
    if len(text) > MAX_CHARACTERS:
        raise BadInput(f"{name} is longer than the limit of {MAX_CHARACTERS:,} characters. Shorten it.")
    return text.removesuffix("\n")

"""Gets the prompt's text from flags, files or a pipe, and turns it into ids."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from cli.flags import PromptFlags
from cli.messages import note
from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from gguf_loader.tokenizer import Tokenizer
from runtime.chat.template import encode_chat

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


def read_prompt(flags: PromptFlags) -> str:
    if flags.prompt is not None:
        return typed_text("-p", flags.prompt, flags.escape)
    if flags.file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise BadInput("There is no prompt. Give text with -p, with -f or on standard input.")
    return read_text("-f", flags.file)


def _template(flags: PromptFlags, file: ModelFile) -> str:
    if flags.template_file:
        return read_text("--chat-template-file", flags.template_file)
    if flags.template is None:
        return file.value("tokenizer.chat_template", str, "")
    if "{" not in flags.template:
        raise BadInput(f"--chat-template {flags.template}: built-in names are not supported. Give the Jinja text.")
    return flags.template


def _variables(flags: PromptFlags) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(variables := json.loads(flags.template_variables or "{}"), dict):
            return variables
    raise BadInput("""--chat-template-kwargs must be a JSON object, such as '{"enable_thinking": false}'.""")


def encode_prompt(text: str, flags: PromptFlags, file: ModelFile, tokenizer: Tokenizer, context: int) -> list[int]:
    system = flags.system and typed_text("-sys", flags.system, escapes=False)
    if flags.system_file:
        system = read_text("-sysf", flags.system_file)
    if (size := len(text) + len(system or "")) > context * max(map(len, tokenizer.vocabulary.texts), default=0):
        raise BadInput(f"The prompt has {size:,} characters, too many for a context of {context:,} tokens. Raise -c.")
    if template := "" if flags.raw else _template(flags, file):
        if not text:
            raise BadInput("The prompt is empty. Give text with -p, with -f or on standard input.")
        turns = [("system", system), ("user", text)]
        messages = [{"role": role, "content": content} for role, content in turns if content is not None]
        return encode_chat(template, messages, tokenizer, _variables(flags))
    if not flags.raw:
        note(f"{file.path.name} has no chat template, so the prompt is continued as raw text")
    if system is not None:
        note("-sys has no effect on raw text")
    if flags.template or flags.template_file or flags.template_variables:
        note("the --chat-template flags have no effect on raw text")
    return tokenizer.encode(text)

"""Gets what the model is asked from flags, files or a pipe, and turns it into ids."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from cli.flags import PromptFlags
from cli.messages import note_once
from cli.other_flags import AUTO, OFF, ON
from cli.text_files import read_json, read_text, typed_text
from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from gguf_loader.tokenizer import Tokenizer
from runtime.chat.messages import Message, read_messages
from runtime.chat.strict_json import parse_json
from runtime.chat.template import encode_chat, encode_within
from runtime.errors import TooLong

if TYPE_CHECKING:
    from runtime.chat.tools import Tools


@dataclass(frozen=True)
class ChatInput:
    messages: list[Message]
    tools: Tools | None = None
    has_messages: bool = True  # and not only a prompt and a system message


def read_question(flags: PromptFlags, needs_text: bool = True) -> ChatInput:
    """Either file may also be a whole request: an object with `messages` and `tools`."""
    messages: list[Message] = []
    tools = None
    if flags.messages:
        given = read_json("--messages", flags.messages)
        messages = read_messages(given.get("messages") if isinstance(given, dict) else given, str(flags.messages))
        tools = given.get("tools") if isinstance(given, dict) else None
    if flags.tools:
        given = read_json("--tools", flags.tools)
        tools = given.get("tools", given) if isinstance(given, dict) else given
    if (system := _system(flags)) is not None:
        if messages and messages[0]["role"] == "system":
            raise BadInput(f"{flags.messages} has a system message, and so has -sys. Keep one of them.")
        messages.insert(0, {"role": "system", "content": system})
    if (needs_text and not flags.messages) or flags.prompt is not None or flags.file:
        messages.append({"role": "user", "content": _text(flags)})
    return ChatInput(messages, as_tools(tools, str(flags.tools or flags.messages)), bool(flags.messages))


def as_tools(described: Any, origin: str) -> Tools | None:
    if described in (None, []):
        return None
    from runtime.chat.tools import Tools  # its validator is slow to import

    return Tools(described, origin)


def _system(flags: PromptFlags) -> str | None:
    if flags.system_file:
        return read_text("-sysf", flags.system_file)
    return flags.system and typed_text("-sys", flags.system, escapes=False)


def _text(flags: PromptFlags) -> str:
    if flags.prompt is not None:
        return typed_text("-p", flags.prompt, flags.escape)
    if flags.file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise BadInput("There is no prompt. Give text with -p, with -f or on standard input.")
    return read_text("-f", flags.file)


def find_template(flags: PromptFlags, file: ModelFile) -> str:
    """Empty for raw text."""
    if flags.raw:
        return ""
    if flags.template_file:
        return read_text("--chat-template-file", flags.template_file)
    if flags.template is None:
        return file.value("tokenizer.chat_template", str, "")
    if "{" not in flags.template:
        raise BadInput(f"--chat-template {flags.template}: built-in names are not supported. Give the Jinja text.")
    return flags.template


def _variables(flags: PromptFlags, template: str) -> dict[str, Any]:
    typed, reasoning = None, flags.reasoning.lower()
    with contextlib.suppress(ValueError):
        typed = parse_json(flags.template_variables or "{}")
    if not isinstance(typed, dict):
        raise BadInput("""--chat-template-kwargs must be a JSON object, such as '{"enable_thinking": false}'.""")
    if reasoning not in (*ON, *OFF, *AUTO):
        raise BadInput(f"-rea must be on, off or auto, but it is {flags.reasoning!r}.")
    asked = {
        "enable_thinking": ("-rea", None if reasoning in AUTO else reasoning in ON),
        "reasoning_effort": ("--reasoning-effort", None if flags.effort == "default" else flags.effort),
    }
    for name, (flag, value) in asked.items():
        if value is not None:
            typed[name] = value
            if name not in template:
                note_once(f"{flag} has no effect: the chat template does not use {name}")
    return {"enable_thinking": True} | typed


def encode_prompt(
    question: ChatInput, flags: PromptFlags, template: str, tokenizer: Tokenizer, context: int
) -> list[int]:
    messages, tools = question.messages, question.tools
    size = sum(len(message["content"]) for message in messages)
    if size > context * max(map(len, tokenizer.vocabulary.texts), default=0):
        raise TooLong(f"The prompt has {size:,} characters, too many for a context of {context:,} tokens. Raise -c.")
    if template:
        if not question.has_messages and not messages[-1]["content"]:
            raise BadInput("The prompt is empty. Give text with -p, with -f or on standard input.")
        if tools and "tools" not in template:
            raise BadInput("The chat template has no place for tools. Give another with --chat-template-file.")
        described = tools.described if tools else None
        return encode_chat(template, messages, tokenizer, _variables(flags, template), described, context)
    if question.has_messages or tools:
        raise BadInput("--messages and --tools need a chat template. Drop -no-cnv, or give --chat-template-file.")
    if not flags.raw:
        note_once("the model has no chat template, so the prompt is continued as raw text")
    if len(messages) > 1:
        note_once("-sys has no effect on raw text")
    if flags.template or flags.template_file or flags.template_variables:
        note_once("the --chat-template flags have no effect on raw text")
    if (flags.reasoning, flags.effort) != (PromptFlags.reasoning, PromptFlags.effort):
        note_once("-rea and --reasoning-effort have no effect on raw text")
    return encode_within(tokenizer, messages[-1]["content"], context)

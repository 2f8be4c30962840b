"""Gets what the model is asked from flags, files or a pipe."""

import os
import sys

from longdraft.cli.flags.attachments import is_anything_piped, read_attachments, read_pipe
from longdraft.cli.flags.groups import InputFlags, PromptFlags
from longdraft.cli.terminal.messages import note, say
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.chat_input import ChatInput, as_tools
from longdraft.runtime.chat.messages import Message, read_messages
from longdraft.runtime.requests.fields import without_nulls
from longdraft.runtime.text_files import STANDARD_STREAM, file_or_stdin, read_json, read_text, typed_text

_STDIN_NAMES = {"/dev/stdin", "/dev/fd/0"}


def read_question(flags: PromptFlags, text: str | None = None) -> ChatInput:
    """`text` is the user's message, in place of that of -p or -f.

    Either file may also be a whole request: an object with `messages` and `tools`.
    """
    messages: list[Message] = []
    tools, settings = None, {}
    if flags.messages:
        given = read_json("--messages", flags.messages)
        messages = read_messages(given.get("messages") if isinstance(given, dict) else given, str(flags.messages))
        if isinstance(given, dict):
            tools = given.get("tools")
            settings = {
                name: value for name, value in without_nulls(given).items() if name not in ("messages", "tools")
            }
    if flags.tools:
        given = read_json("--tools", flags.tools)
        tools = given.get("tools", given) if isinstance(given, dict) else given
    if (system := _system(flags)) is not None:
        if messages and messages[0]["role"] == "system":
            raise BadInput(f"{flags.messages} has a system message, and so has -sys. Keep one of them.")
        messages.insert(0, {"role": "system", "content": system})
    if (text := _flag_text(flags) if text is None else text) is not None:
        messages.append({"role": "user", "content": text})
    return ChatInput(messages, as_tools(tools, str(flags.tools or flags.messages)), bool(flags.messages), settings)


def _system(flags: PromptFlags) -> str | None:
    if flags.system_file:
        return read_text("-sysf", flags.system_file)
    return flags.system and typed_text("-sys", flags.system, escapes=False)


def _flag_text(flags: PromptFlags) -> str | None:
    if flags.prompt is not None:
        return typed_text("-p", flags.prompt, flags.escape)
    return read_text("-f", file_or_stdin(flags.file)) if flags.file else None


def typed_prompt(flags: PromptFlags, given: InputFlags) -> str | None:
    """The text of the argument, of -p or of -f. Backslashes in the argument stay as they are."""
    if given.text is None:
        return _flag_text(flags)
    if flags.prompt is not None or flags.file:
        raise BadInput(f"{given.text!r:.80}: unexpected, since -p or -f gives the prompt. To add a file, use --attach.")
    if given.text.lower().endswith(".gguf"):
        raise BadInput(f"{given.text!r:.80}: unexpected; a model goes after -m.")
    if given.attach and os.path.isfile(given.text):
        note(f"the name {given.text} is taken as the prompt; to attach that file too, write --attach before it")
    return typed_text("the prompt", given.text, escapes=False)


def user_message(flags: PromptFlags, given: InputFlags) -> str | None:
    """Join the attachments, the piped input and the prompt. Return None if --messages holds all there is."""
    paths = given.attach or []
    readers = [flags.file, *paths].count(STANDARD_STREAM)
    if readers > 1:
        raise BadInput("Standard input can be read only once. Give - to only one of -f and --attach.")
    prompt, parts = typed_prompt(flags, given), read_attachments("--attach", paths)
    has_flag = flags.prompt is not None or flags.file or flags.messages
    if readers or sys.stdin.isatty():  # there is no pipe, or a flag has read it
        if prompt is None and not (parts or flags.messages):
            raise BadInput(
                "There is no prompt. Give it in quotes, with -p or -f, or on standard input. "
                "For a conversation, use `longdraft chat`."
            )
    elif given.text is not None:  # a pipe joins the argument
        if is_anything_piped() and (piped := read_pipe()):
            parts.append(piped)
    elif not has_flag:  # the pipe is the prompt
        if (piped := read_text("-f", None)) or not parts:
            parts.append(piped)
    elif _STDIN_NAMES.isdisjoint(map(str, (flags.file, flags.messages, *paths))) and is_anything_piped():
        say("warning: the piped input is not read, since a flag gives the prompt; add `--attach -` to include it")
    if prompt is not None:
        parts.append(prompt)
    return "\n\n".join(parts) if parts else None


def given_template(flags: PromptFlags) -> str | None:
    """Empty for raw text, and None for the model's own."""
    if flags.raw:
        return ""
    if flags.template_file:
        return read_text("--chat-template-file", flags.template_file)
    if flags.template not in (None, "chatml") and "{" not in str(flags.template):
        advice = "Leave it out to use the model's own template, or give Jinja with --chat-template-file"
        raise BadInput(f"--chat-template {flags.template}: of the built-in names, only chatml is supported. {advice}.")
    return flags.template

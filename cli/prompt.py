"""Gets what the model is asked from flags, files or a pipe."""

import sys

from cli.flags import PromptFlags
from cli.json_options import without_nulls
from cli.text_files import file_or_stdin, read_json, read_text, typed_text
from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from runtime.chat.chat_input import ChatInput, as_tools
from runtime.chat.messages import Message, read_messages

_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def read_question(flags: PromptFlags, needs_text: bool = True) -> ChatInput:
    """Either file may also be a whole request: an object with `messages` and `tools`."""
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
    if (needs_text and not flags.messages) or flags.prompt is not None or flags.file:
        messages.append({"role": "user", "content": _text(flags)})
    return ChatInput(messages, as_tools(tools, str(flags.tools or flags.messages)), bool(flags.messages), settings)


def _system(flags: PromptFlags) -> str | None:
    if flags.system_file:
        return read_text("-sysf", flags.system_file)
    return flags.system and typed_text("-sys", flags.system, escapes=False)


def _text(flags: PromptFlags) -> str:
    if flags.prompt is not None:
        return typed_text("-p", flags.prompt, flags.escape)
    if flags.file is None and sys.stdin.isatty():
        raise BadInput("There is no prompt. Give text with -p, with -f or on standard input.")
    return read_text("-f", file_or_stdin(flags.file))


def find_template(flags: PromptFlags, file: ModelFile) -> str:
    """Empty for raw text."""
    if flags.raw:
        return ""
    if flags.template_file:
        return read_text("--chat-template-file", flags.template_file)
    if flags.template is None:
        return file.value("tokenizer.chat_template", str, "")
    if flags.template == "chatml":
        return _CHATML
    if "{" not in flags.template:
        advice = "Leave it out to use the model's own template, or give Jinja with --chat-template-file"
        raise BadInput(f"--chat-template {flags.template}: of the built-in names, only chatml is supported. {advice}.")
    return flags.template


def find_tool_template(flags: PromptFlags, file: ModelFile) -> str:
    """The file's own template for conversations with tools, or else empty."""
    is_replaced = flags.template is not None or flags.template_file
    return "" if is_replaced else file.value("tokenizer.chat_template.tool_use", str, "")

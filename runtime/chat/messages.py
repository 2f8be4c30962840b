"""Turns OpenAI's messages into the form that chat templates are written for."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.strict_json import parse_json

Message = dict[str, Any]
OnMended = Callable[[str], None]  # It gets a note on what was changed.

LEFT_OUT = "[Left out: the model reads only text.]"  # It stands for an image, a sound or a file.

_MEDIA = "image_url", "input_image", "input_file", "file", "input_audio", "audio_url", "video_url", "input_video"
_RENAMED_ROLES = {"developer": "system", "function": "tool"}  # to the names that templates know
_ROLES = "system", "developer", "user", "assistant", "tool"
_LEADING_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.S)


class TextParts(str):
    """Content that came in several parts. They are joined once the chat template is known."""

    parts: list[str]

    @classmethod
    def of(cls, parts: list[str]) -> str:
        if len(parts) < 2:
            return "".join(parts)
        text = cls("".join(parts))
        text.parts = parts
        return text


class ClosedThought(str):
    """A thought that came with its closing tag. If the reply is continued, the answer comes next."""


def read_messages(described: Any, origin: str, on_mended: OnMended | None = None) -> list[Message]:
    """An agent sends an image, or a broken call, with every later request. With `on_mended`, those are not refused."""
    if not isinstance(described, list) or not described:
        raise BadInput(f"{origin} must hold a JSON array with at least one message.")
    messages = []
    for number, message in enumerate(described, 1):
        try:
            messages.append(_message(message, on_mended))
        except ValueError as error:
            raise BadInput(f"{origin}: message {number} cannot be used: {error}.") from error
    return messages


def _message(given: Any, on_mended: OnMended | None) -> Message:
    if not isinstance(given, dict) or given.get("role") not in (*_ROLES, *_RENAMED_ROLES):
        raise ValueError(f'it needs a "role", one of {", ".join(_ROLES)}')
    message = {key: value for key, value in given.items() if value is not None}
    role = message["role"] = _RENAMED_ROLES.get(given["role"], given["role"])
    calls = message.pop("tool_calls", []) or ([message.pop("function_call")] if "function_call" in message else [])
    if not isinstance(calls, list):
        raise ValueError('"tool_calls" must be an array')
    if "content" not in message and role not in ("assistant", "tool"):
        raise ValueError('it has no "content"')
    content = message.get("content", "")
    if content == "":
        content = message.get("refusal", LEFT_OUT if "audio" in message else "")
    message["content"] = _text(content, replaces_media=bool(on_mended) or role == "tool")
    if on_mended and LEFT_OUT in message["content"]:
        on_mended("an image, a sound or a file is replaced by a line of text, since the model reads only text")
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if not isinstance(message.get("reasoning_content", ""), str):
        raise ValueError('"reasoning_content" must be text')
    if role == "assistant" and (match := _LEADING_THOUGHT.match(message["content"])):
        thoughts = dict.fromkeys(filter(None, (message.get("reasoning_content"), match[1].strip("\n"))))
        message |= {"reasoning_content": ClosedThought("\n\n".join(thoughts)), "content": match[2].lstrip("\n")}
    return message | ({"tool_calls": [_call(call, on_mended) for call in calls]} if calls else {})


def _text(content: Any, replaces_media: bool) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": kind} if replaces_media and kind in _MEDIA:
                texts.append(LEFT_OUT)
            case _:
                raise ValueError('"content" must be text, or an array of text parts')
    return TextParts.of(texts)


def _call(call: Any, on_mended: OnMended | None) -> Message:
    match call:
        case {"custom": {"name": name, "input": text}}:
            call = {"id": call.get("id"), "function": {"name": name, "arguments": {"input": text}}}
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool call needs a "function" with a "name"')
    try:
        arguments = _arguments(function)
    except ValueError:
        if not on_mended:
            raise
        on_mended("a tool call's arguments are not a valid JSON object, so they are mended or given as text")
        arguments = _mended_arguments(function["arguments"])
    outer = call if "function" in call else {}
    return {"type": "function"} | outer | {"function": {"name": function["name"], "arguments": arguments}}


def _arguments(function: Message) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"the arguments of {function['name']:.60} are not JSON ({error})") from error
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {function['name']:.60} must be a JSON object")
    return arguments


def _mended_arguments(given: Any) -> dict[str, Any]:
    """Half a character is replaced. Whatever is still no object becomes the one argument, so that no text is lost."""
    with suppress(ValueError):
        given = parse_json(given, mends=True) if isinstance(given, str) else given
    return given if isinstance(given, dict) else {"input": given}

"""Turns OpenAI's messages into the form that chat templates are written for."""

import re
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.partial_json import arguments_so_far
from longdraft.runtime.chat.strict_json import parse_json

Message = dict[str, Any]

# It stands for an image or a file in a tool's result. Refusing one would end an agent's conversation for good.
LEFT_OUT = "[Left out: the model reads only text.]"

_MEDIA = "image_url", "input_image", "input_file", "file"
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


def read_messages(described: Any, origin: str, keeps_broken_calls: bool = False) -> list[Message]:
    """An agent sends back a call that was cut off. Refusing that would end its conversation for good."""
    if not isinstance(described, list) or not described:
        raise BadInput(f"{origin} must hold a JSON array with at least one message.")
    messages = []
    for number, message in enumerate(described, 1):
        try:
            messages.append(_message(message, keeps_broken_calls))
        except ValueError as error:
            raise BadInput(f"{origin}: message {number} cannot be used: {error}.") from error
    return messages


def _message(given: Any, keeps_broken_calls: bool) -> Message:
    if not isinstance(given, dict) or given.get("role") not in _ROLES:
        raise ValueError(f'it needs a "role", one of {", ".join(_ROLES)}')
    message = {key: value for key, value in given.items() if value is not None}
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise ValueError('"tool_calls" must be an array')
    if "content" not in message and given["role"] not in ("assistant", "tool"):
        raise ValueError('it has no "content"')
    message["content"] = _text(message.get("content", ""), given["role"])
    if given["role"] == "developer":  # few templates know this newer name
        message["role"] = "system"
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if not isinstance(message.get("reasoning_content", ""), str):
        raise ValueError('"reasoning_content" must be text')
    if given["role"] == "assistant" and (match := _LEADING_THOUGHT.match(message["content"])):
        message |= {"reasoning_content": ClosedThought(match[1].strip("\n")), "content": match[2].lstrip("\n")}
    return message | ({"tool_calls": [_call(call, keeps_broken_calls) for call in calls]} if calls else {})


def _text(content: Any, role: str) -> str:
    if isinstance(content, str):
        return content
    texts = []
    for part in content if isinstance(content, list) else [None]:
        match part:
            case {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": kind} if role == "tool" and kind in _MEDIA:
                texts.append(LEFT_OUT)
            case _:
                raise ValueError('"content" must be text, or an array of text parts')
    return TextParts.of(texts)


def _call(call: Any, keeps_broken: bool) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool call needs a "function" with a "name"')
    arguments = function.get("arguments") or {}
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        if not keeps_broken:
            raise ValueError(f"the arguments of {function['name']:.60} are not JSON ({error})") from error
        arguments = arguments_so_far(str(arguments))
    if keeps_broken and not isinstance(arguments, dict):
        arguments = {}
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {function['name']:.60} must be a JSON object")
    outer = call if "function" in call else {}
    return {"type": "function"} | outer | {"function": {"name": function["name"], "arguments": arguments}}

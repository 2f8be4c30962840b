"""Turns OpenAI's messages into the form that chat templates are written for."""

import re
from typing import Any

from gguf_loader.errors import BadInput
from runtime.chat.markup import THOUGHT
from runtime.chat.strict_json import parse_json

Message = dict[str, Any]

_ROLES = "system", "developer", "user", "assistant", "tool"
_LEADING_THOUGHT = re.compile(rf"\s*{THOUGHT[0]}(.*?){THOUGHT[1]}(.*)", re.S)


def read_messages(described: Any, origin: str) -> list[Message]:
    if not isinstance(described, list) or not described:
        raise BadInput(f"{origin} must hold a JSON array with at least one message.")
    messages = []
    for number, message in enumerate(described, 1):
        try:
            messages.append(_message(message))
        except ValueError as error:
            raise BadInput(f"{origin}: message {number} cannot be used: {error}.") from error
    return messages


def _message(given: Any) -> Message:
    if not isinstance(given, dict) or given.get("role") not in _ROLES:
        raise ValueError(f'it needs a "role", one of {", ".join(_ROLES)}')
    message = {key: value for key, value in given.items() if value is not None}
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise ValueError('"tool_calls" must be an array')
    if "content" not in message and given["role"] != "assistant":
        raise ValueError('it has no "content"')
    message["content"] = _text(message.get("content", ""))
    if given["role"] == "developer":  # few templates know this newer name
        message["role"] = "system"
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])
    if given["role"] == "assistant" and (match := _LEADING_THOUGHT.match(message["content"])):
        message |= {"reasoning_content": match[1].strip("\n"), "content": match[2].lstrip("\n")}
    return message | ({"tool_calls": list(map(_call, calls))} if calls else {})


def _text(content: Any) -> str:
    match content:
        case str():
            return content
        case list() if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            return "".join(part["text"] for part in content)
    raise ValueError('"content" must be text, or an array of text parts')


def _call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool call needs a "function" with a "name"')
    arguments = function.get("arguments") or {}
    try:
        arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"the arguments of {function['name']:.60} are not JSON ({error})") from error
    if not isinstance(arguments, dict):
        raise ValueError(f"the arguments of {function['name']:.60} must be a JSON object")
    outer = call if "function" in call else {}
    return {"type": "function"} | outer | {"function": {"name": function["name"], "arguments": arguments}}

"""Turns the result of a tool that an API's own service ran, such as a web search, into text for the prompt."""

import json
from typing import Any

from longdraft.runtime.chat.messages import LEFT_OUT


def as_text(result: Any) -> str:
    readable = _readable(result)
    return readable if isinstance(readable, str) else json.dumps(readable, ensure_ascii=False)


def _readable(value: Any) -> Any:
    """Images, binary files and encrypted fields would only fill the context."""
    match value:
        case {"type": "base64" | "computer_screenshot" | "image"}:
            return LEFT_OUT
        case dict():
            return {key: _readable(each) for key, each in value.items() if not key.startswith("encrypted_")}
        case list():
            return list(map(_readable, value))
    return value

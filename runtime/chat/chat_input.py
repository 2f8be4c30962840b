"""What the model is asked: messages, and the tools that it may call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runtime.chat.messages import Message

if TYPE_CHECKING:
    from runtime.chat.tools import Tools


@dataclass(frozen=True)
class ChatInput:
    messages: list[Message]
    tools: Tools | None = None
    is_conversation: bool = True  # False if the user gave only a prompt, and perhaps a system message


def as_tools(described: Any, origin: str) -> Tools | None:
    if described in (None, []):
        return None
    from runtime.chat.tools import Tools  # its validator is slow to import

    return Tools(described, origin)

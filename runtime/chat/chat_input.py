"""What the model is asked: messages, and the tools that it may call."""

from dataclasses import dataclass, field
from typing import Any

from longdraft.runtime.chat.messages import Message
from longdraft.runtime.chat.tools import Tools


@dataclass(frozen=True)
class ChatInput:
    messages: list[Message]
    tools: Tools | None = None
    is_conversation: bool = True  # False if the user gave only a prompt, and perhaps a system message
    settings: dict[str, Any] = field(default_factory=dict)  # the other fields of a file that holds a whole request


def as_tools(described: Any, origin: str) -> Tools | None:
    return None if described in (None, []) else Tools(described, origin)

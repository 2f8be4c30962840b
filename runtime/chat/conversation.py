"""The messages of a chat, and which of them the model still sees."""

from dataclasses import dataclass, field, replace
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.messages import Message, TextParts, read_messages

FORMAT, VERSION = "longdraft chat", 1


def _saved(message: Message) -> Message:
    if isinstance(content := message["content"], TextParts):
        return message | {"content": [{"type": "text", "text": part} for part in content.parts]}
    return message


@dataclass(frozen=True)
class Conversation:
    """A turn is a user's message and all that answers it."""

    system: str | None = None
    turns: list[list[Message]] = field(default_factory=list)
    dropped: int = 0  # the oldest turns, which no longer fit the context. They are still saved.

    @classmethod
    def of(cls, messages: list[Message]) -> "Conversation":
        has_system, turns = bool(messages) and messages[0]["role"] == "system", list[list[Message]]()
        for message in messages[has_system:]:
            if message["role"] == "user" or not turns:
                turns.append([])
            turns[-1].append(message)
        return cls(messages[0]["content"] if has_system else None, turns)

    @classmethod
    def loaded(cls, saved: Any, origin: str) -> "Conversation":
        """From what `saved` gives, or from OpenAI's messages."""
        if isinstance(saved, dict) and saved.get("format") == FORMAT and saved.get("version") != VERSION:
            raise BadInput(f"{origin} has format version {saved.get('version')}. Use the longdraft that made it.")
        messages = saved.get("messages") if isinstance(saved, dict) else saved
        return cls.of(read_messages(messages, origin) if messages != [] else [])

    def saved(self, tools: list[Message] | None) -> dict[str, Any]:
        fields = {
            "format": FORMAT,
            "version": VERSION,
            "messages": list(map(_saved, replace(self, dropped=0).messages())),
        }
        return fields | ({"tools": tools} if tools else {})

    def messages(self) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + [message for turn in self.turns[self.dropped :] for message in turn]

    def asked(self, text: str) -> "Conversation":
        return replace(self, turns=[*self.turns, [{"role": "user", "content": text}]])

    def answered(self, message: Message) -> "Conversation":
        return replace(self, turns=[*self.turns[:-1], [*self.turns[-1], message]])

    def unanswered(self) -> "Conversation":
        """Without the last reply."""
        last = self.turns[-1]
        return replace(
            self, turns=[*self.turns[:-1], last[:-1] if last[-1]["role"] == "assistant" else last], dropped=0
        )

    def undone(self) -> "Conversation":
        return replace(self, turns=self.turns[:-1], dropped=0)

    def halved(self) -> "Conversation | None":
        """Without the older half of the turns that the model sees, or None if only the last is left."""
        half = (len(self.turns) - self.dropped) // 2
        return replace(self, dropped=self.dropped + half) if half else None

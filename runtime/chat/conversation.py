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
    trims: int = 0  # how often the longest text of the oldest turn that is left has been cut to its later half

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
            "messages": list(map(_saved, replace(self, dropped=0, trims=0).messages())),
        }
        return fields | ({"tools": tools} if tools else {})

    def messages(self) -> list[Message]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + self._oldest_turn() + [message for turn in self.turns[self.dropped + 1 :] for message in turn]

    def asked(self, text: str) -> "Conversation":
        return replace(self, turns=[*self.turns, [{"role": "user", "content": text}]])

    @property
    def last_reply(self) -> Message | None:
        """None if the last message is not the assistant's."""
        return self.turns[-1][-1] if self.turns and self.turns[-1][-1]["role"] == "assistant" else None

    def answered(self, message: Message) -> "Conversation":
        """The message replaces a last reply, which it has continued."""
        return replace(
            self, turns=[*self.turns[:-1], [*(self.turns[-1][:-1] if self.last_reply else self.turns[-1]), message]]
        )

    def unanswered(self) -> "Conversation":
        """Without the last reply."""
        last = self.turns[-1]
        return replace(
            self, turns=[*self.turns[:-1], last[:-1] if last[-1]["role"] == "assistant" else last], dropped=0, trims=0
        )

    def undone(self) -> "Conversation":
        return replace(self, turns=self.turns[:-1], dropped=0, trims=0)

    def shortened(self, fewest_characters: int) -> "Conversation | None":
        """With less for the model to see. None if no text of so many characters is left to cut.

        The older half of the turns goes first. The turn before the last is only trimmed, since the last message may
        ask to continue it.
        """
        seen = len(self.turns) - self.dropped
        if seen > 2:
            return replace(self, dropped=self.dropped + min(seen // 2, seen - 2), trims=0)
        if seen < 2:
            return None
        message, key = _longest_text(self._oldest_turn())
        return replace(self, trims=self.trims + 1) if len(message[key]) >= fewest_characters else None

    def last_turn_alone(self) -> "Conversation | None":
        """None if the model sees no other."""
        return replace(self, dropped=len(self.turns) - 1, trims=0) if len(self.turns) - self.dropped > 1 else None

    def _oldest_turn(self) -> list[Message]:
        """As the model sees it."""
        turn = [dict(message) for turn in self.turns[self.dropped :][:1] for message in turn]
        for _ in range(self.trims if turn else 0):
            message, key = _longest_text(turn)
            message[key] = message[key][len(message[key]) // 2 :]
        return turn


def _longest_text(turn: list[Message]) -> tuple[Message, str]:
    texts = ((message, key) for message in turn for key in ("content", "reasoning_content") if key in message)
    return max(texts, key=lambda text: len(text[0][text[1]]))

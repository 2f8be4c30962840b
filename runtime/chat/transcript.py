"""Collects a reply as it streams, in the fields that scripts read."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from longdraft.gguf_loader.reply_formats import (
    CALL_FORMATS,
    COMMON_CALL_FORMATS,
    THINK,
    THOUGHT_FORMATS,
    CallFormat,
    ThoughtFormat,
)
from longdraft.runtime.chat.reply_parser import Piece, ReplyParser, Text
from longdraft.runtime.chat.schemas import Schema, answer_fault
from longdraft.runtime.chat.tool_calls import BadCall, Call
from longdraft.runtime.chat.tools import Tools
from longdraft.runtime.text_stream import TextStream


@dataclass(frozen=True)
class ParseSettings:
    """How a reply is taken apart."""

    format: str = "none"  # which leaves thoughts in the answer; deepseek-legacy has them there and apart
    thinking: bool | None = None  # whether the prompt ends inside a thought; None if the reply may open one
    tools: Tools | None = None
    thought: ThoughtFormat = THINK
    calls: CallFormat | None = None  # None if the chat template's way of writing calls is not known
    before_closing: str = ""  # what the chat template writes between a thought and its closing tag

    def parser(self, splits: bool, reads_calls: bool = True) -> ReplyParser:
        calls = (self.calls, *COMMON_CALL_FORMATS) if self.calls else COMMON_CALL_FORMATS
        return ReplyParser(splits, self.thinking, self.tools if reads_calls else None, self.thought, calls)

    def stored(self) -> dict[str, Any]:
        """For a run file."""
        names = {"thought": self.thought.name, "calls": self.calls.name if self.calls else None}
        tools, closing = self.tools.described if self.tools else None, {"before_closing": self.before_closing}
        return {"format": self.format, "thinking": self.thinking, "tools": tools} | names | closing

    @classmethod
    def restored(cls, fields: dict[str, Any]) -> "ParseSettings":
        tools = Tools(fields["tools"], "the run file") if fields["tools"] else None
        thought = next((each for each in THOUGHT_FORMATS if each.name == fields.get("thought")), THINK)
        calls = next((each for each in CALL_FORMATS if each.name == fields.get("calls")), None)
        return cls(fields["format"], fields["thinking"], tools, thought, calls, fields.get("before_closing", ""))


class Transcript:
    def __init__(self, parsing: ParseSettings, stops: Sequence[str] = ()) -> None:
        """The stop strings are matched only in the answer."""
        self._parsing = parsing
        self._stops = stops
        self._answer = TextStream(stops)
        legacy = parsing.format == "deepseek-legacy"
        self._parser = parsing.parser(splits=parsing.format != "none" and not legacy)
        self._thoughts = parsing.parser(splits=True, reads_calls=False) if legacy else None
        self._raw: list[str] = []
        self._pieces: list[Piece] = []

    @property
    def is_thinking(self) -> bool:
        return self._parser.is_thinking

    @property
    def stop_string(self) -> str | None:
        return self._answer.stopped

    def set_stops(self, stops: Sequence[str]) -> None:
        """For a transcript that has had none so far."""
        self._stops, self._answer = stops, TextStream(stops)

    def push(self, text: str, is_last: bool = False) -> list[Piece]:
        if self.stop_string is not None:
            return []
        self._raw.append(text)
        pieces = self._parser.push(text, is_last)
        if self._thoughts:
            pieces = [*_of_kind(self._thoughts.push(text, is_last), "thought"), *pieces]
        if self._stops:
            pieces = list(self._before_a_stop(pieces, is_last))
        self._pieces += pieces
        return pieces

    def _before_a_stop(self, pieces: list[Piece], is_last: bool) -> Iterator[Piece]:
        for piece in pieces:
            if not (isinstance(piece, Text) and piece.kind == "answer"):
                yield from (*self._held_answer(), piece)
            elif text := self._answer.push(piece.text.encode()):
                yield Text("answer", text)
            if self.stop_string is not None:
                raw = "".join(self._raw)
                self._raw = [raw.rpartition(self._answer.dropped)[0] if self._answer.dropped in raw else raw]
                return
        if is_last:
            yield from self._held_answer()

    def _held_answer(self) -> list[Text]:
        """What was held back as the possible start of a stop string."""
        held, self._answer = self._answer.flush(), TextStream(self._stops)
        return [Text("answer", held)] if held else []

    def schema_fault(self, schema: Schema) -> str | None:
        """For a finished reply. It may break a rule that its grammar could not enforce."""
        pieces = self._parsing.parser(splits=True).push("".join(self._raw), is_last=True)
        if any(isinstance(piece, Call | BadCall) for piece in pieces):
            return None
        return answer_fault(schema, "".join(piece.text for piece in _of_kind(pieces, "answer")))

    def fields(self) -> dict[str, Any]:
        pieces = self._pieces
        answer = (p for p in pieces if isinstance(p, BadCall) or (isinstance(p, Text) and p.kind == "answer"))
        return {
            "text": "".join(piece.text for piece in answer),
            "reasoning": "".join(piece.text for piece in pieces if isinstance(piece, Text) and piece.kind == "thought"),
            "tool_calls": [asdict(piece) for piece in pieces if isinstance(piece, Call)],
            "raw_text": "".join(self._raw),
            "tool_call_errors": [asdict(p) | {"text": p.text.lstrip()} for p in pieces if isinstance(p, BadCall)],
        }


def _of_kind(pieces: Iterable[Piece], kind: str) -> list[Text]:
    return [piece for piece in pieces if isinstance(piece, Text) and piece.kind == kind]

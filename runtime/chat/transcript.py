"""Collects a reply as it streams, in the fields that scripts read."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from runtime.chat.reply_parser import Piece, ReplyParser, Text
from runtime.chat.tool_calls import BadCall, Call

if TYPE_CHECKING:
    from runtime.chat.tools import Tools


@dataclass(frozen=True)
class ReplyFormat:
    """How a reply is taken apart."""

    format: str = "none"  # which leaves thoughts in the answer; deepseek-legacy has them there and apart
    thinking: bool | None = None  # as `markup.is_thinking` tells
    tools: Tools | None = None


class Transcript:
    def __init__(self, reading: ReplyFormat) -> None:
        legacy = reading.format == "deepseek-legacy"
        self._parser = ReplyParser(reading.format != "none" and not legacy, reading.thinking, reading.tools)
        self._thoughts = ReplyParser(True, reading.thinking, None) if legacy else None
        self._raw: list[str] = []
        self._pieces: list[Piece] = []

    def push(self, text: str, is_last: bool = False) -> list[Piece]:
        def parsed(parser: ReplyParser) -> list[Piece]:
            return [*parser.push(text), *(parser.flush() if is_last else ())]

        pieces = [piece for piece in parsed(self._parser) if not isinstance(piece, Text) or piece.text]
        self._raw.append(text)
        self._pieces += pieces + (_of_kind(parsed(self._thoughts), "thought") if self._thoughts else [])
        return pieces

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


def _of_kind(pieces: Iterable[Piece], kind: str) -> list[Piece]:
    return [piece for piece in pieces if isinstance(piece, Text) and piece.kind == kind]

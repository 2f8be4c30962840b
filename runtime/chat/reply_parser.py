"""Splits a reply into thoughts, answer and tool calls as it streams. How the text is cut makes no difference."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from runtime.chat.markup import CALLS, THOUGHT
from runtime.chat.tool_calls import BadCall, Call, read_calls

if TYPE_CHECKING:
    from runtime.chat.tools import Tools


@dataclass(frozen=True)
class Text:
    kind: Literal["thought", "answer", "markup"]  # markup is a call as it is written, with the space around it
    text: str


Piece = Text | Call | BadCall


def _split(text: str, tags: Iterable[str]) -> tuple[str, str]:
    """What is safe to pass on, and what must wait: white space at the end, and then a tag or the start of one."""
    cut = len(text)
    for tag in tags:
        starts = (i for i in range(max(len(text) - len(tag), 0), len(text)) if tag.startswith(text[i:]))
        cut = min(cut, text.index(tag) if tag in text else next(starts, cut))
    cut = len(text[:cut].rstrip())
    return text[:cut], text[cut:]


class ReplyParser:
    def __init__(self, splits: bool, thinking: bool | None, tools: Tools | None) -> None:
        """`thinking` tells whether the prompt ends inside a thought, or is None if the reply may open one."""
        self._tools, self._held = tools, ""
        self._splits = splits
        self._state = "thought" if thinking else "start" if thinking is None else "answer"
        self._is_fresh = bool(thinking)  # whether white space is being skipped, after a tag
        self._space, self._opening, self._block = "", "", list[str]()
        self._after_call = False

    def push(self, text: str) -> Iterator[Piece]:
        self._held += text
        before = None
        while before != self._state:
            before = self._state
            if self._is_fresh and self._splits:
                self._held = self._held.lstrip()
                self._is_fresh = not self._held
            yield from (piece for piece in getattr(self, f"_in_{self._state}")() if piece != Text("answer", ""))

    def flush(self) -> Iterator[Piece]:
        if self._state == "call":
            yield from self._take_markup(len(self._held))
            yield from self._close_call()
        elif self._state == "thought" and self._splits:
            yield Text("thought", self._held.rstrip())
        else:
            yield Text("markup" if self._after_call and self._held.isspace() else "answer", self._held)

    def _in_start(self) -> Iterator[Piece]:
        text = self._held.lstrip()
        if text.startswith(THOUGHT[0]):
            yield from self._skip_tag(THOUGHT[0], "thought")
        elif not THOUGHT[0].startswith(text):
            self._state = "answer"

    def _in_thought(self) -> Iterator[Piece]:
        safe, self._held = _split(self._held, THOUGHT[1:])
        if safe:
            yield Text("thought" if self._splits else "answer", safe)
        if self._held.lstrip().startswith(THOUGHT[1]):
            yield from self._skip_tag(THOUGHT[1], "answer")

    def _skip_tag(self, tag: str, state: str) -> Iterator[Piece]:
        space, _, self._held = self._held.partition(tag)
        self._state, self._is_fresh = state, True
        yield Text("answer", "" if self._splits else space + tag)

    def _in_answer(self) -> Iterator[Piece]:
        safe, self._held = _split(self._held, CALLS) if self._tools else (self._held, "")
        self._after_call &= not safe
        yield Text("answer", safe)
        for opening in filter(self._held.lstrip().startswith, CALLS):
            self._space, _, self._held = self._held.partition(opening)
            self._state, self._opening, self._block = "call", opening, [opening]
            yield Text("markup", self._space + opening)

    def _in_call(self) -> Iterator[Piece]:
        closing = CALLS[self._opening]
        if closing in self._held:
            yield from self._take_markup(self._held.index(closing) + len(closing))
            yield from self._close_call()
        else:
            yield from self._take_markup(len(_split(self._held, [closing])[0]))

    def _take_markup(self, count: int) -> Iterator[Piece]:
        taken, self._held = self._held[:count], self._held[count:]
        self._block.append(taken)
        yield Text("markup", taken)

    def _close_call(self) -> Iterator[Piece]:
        assert self._tools
        pieces = read_calls("".join(self._block), self._opening, self._tools)
        self._state, self._after_call = "answer", isinstance(pieces[0], Call)
        for piece in pieces:
            yield piece if isinstance(piece, Call) else BadCall(piece.kind, piece.error, self._space + piece.text)

"""One reply as blocks of thought, answer and tool call, which is how the dialects send it."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from longdraft.runtime.chat.reply_parser import CallArguments, CallStart, Piece, Text
from longdraft.runtime.chat.tool_calls import BadCall, Call
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.generation.events import Event, Stats, Token
from longdraft.runtime.request import Request
from longdraft.runtime.requests.collector import ReplyCollector

BlockKind = Literal["thought", "answer", "call"]


def new_id() -> str:
    return secrets.token_hex(12)


@dataclass(eq=False)
class Block:
    kind: BlockKind
    index: int
    name: str = ""  # of the tool
    id: str = field(default_factory=new_id)
    parts: list[str] = field(default_factory=list)  # of its text, or of its arguments' JSON
    error: str | None = None  # why a call turned out to be malformed, after its start had been sent

    @property
    def text(self) -> str:
        return "".join(self.parts)


class Change(NamedTuple):
    kind: Literal["start", "delta", "end"]
    block: Block
    text: str = ""


class Update(NamedTuple):
    """What one token did. The last update has no token."""

    token: Token | None
    changes: list[Change]


class Choice(ReplyCollector):
    def __init__(self, index: int, request: Request, parsing: ParseSettings, piece: Callable[[int], bytes]) -> None:
        super().__init__(request, parsing, piece)
        self.index = index
        self.blocks: list[Block] = []
        self.notes: list[str] = []
        self._open: Block | None = None
        self._changes: list[Change] = []

    @property
    def ending(self) -> Literal["eos", "stop", "calls", "length"]:
        assert self.finished
        if self.stop_string is None and self.finished.reason != "eos":
            return "length"
        if self.calls:
            return "calls"
        return "eos" if self.stop_string is None else "stop"

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.blocks if block.kind == "call"]

    def text_of(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def advance(self, event: Event) -> Update | None:
        count = len(self.tokens)
        for piece in self.take(event):
            self._take_piece(piece)
        if self.finished:
            self._close_block()
            if fallback := self.finished.stats.fallback:
                self.notes.append(f"since an earlier failure, the model runs {fallback}")
            if self.schema_fault and self.ending == "eos":
                self.notes.append(self.schema_fault)
        elif len(self.tokens) == count:
            return None
        changes, self._changes = self._changes, []
        return Update(None if self.finished else self.tokens[-1], changes)

    def timings(self) -> dict[str, Any]:
        """As llama-server names them. Reading the prompt gives the first token."""
        stats = self.finished.stats if self.finished else Stats("")
        read = len(self.request.prompt) - self.cached_tokens
        timings: dict[str, Any] = {"cache_n": self.cached_tokens}
        for name, count, timed, seconds in (
            ("prompt", read, read, stats.prompt_seconds),
            ("predicted", len(self.tokens), len(self.tokens) - stats.resumed_tokens - 1, stats.generate_seconds),
        ):
            has_rate = timed > 0 and seconds > 0
            timings[f"{name}_n"] = count
            timings[f"{name}_ms"] = 1e3 * seconds
            timings[f"{name}_per_token_ms"] = 1e3 * seconds / timed if has_rate else 0.0
            timings[f"{name}_per_second"] = timed / seconds if has_rate else 0.0
        return timings | {"draft_n": stats.drafted, "draft_n_accepted": stats.accepted}

    def _take_piece(self, piece: Piece) -> None:
        match piece:
            case Text("answer" | "thought" as part, text):
                self._add(part, text)
            case CallStart(name):
                self._start_block("call", name)
            case CallArguments(text):
                self._add("call", text)
            case Call():
                self._close_block()
            case BadCall(kind, error, text):
                # An announced call stays a call. An agent then tells the model what is wrong, and goes on.
                self.notes.append(f"a tool call cannot be used: {error}")
                if self._open and self._open.kind == "call":
                    self._open.error = error if kind == "malformed" else None
                    self._close_block()
                else:
                    self._add("answer", text)

    def _add(self, kind: BlockKind, text: str) -> None:
        if text:
            block = self._open if self._open and self._open.kind == kind else self._start_block(kind)
            block.parts.append(text)
            self._changes.append(Change("delta", block, text))

    def _start_block(self, kind: BlockKind, name: str = "") -> Block:
        self._close_block()
        self._open = Block(kind, len(self.blocks), name)
        self.blocks.append(self._open)
        self._changes.append(Change("start", self._open))
        return self._open

    def _close_block(self) -> None:
        if self._open:
            self._changes.append(Change("end", self._open))
        self._open = None

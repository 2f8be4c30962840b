"""One reply while it arrives, as blocks of thought, answer and tool call. Every dialect writes from these."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from longdraft.runtime.chat.reply_parser import CallArguments, CallStart, Piece, Text
from longdraft.runtime.chat.tool_calls import BadCall, Call
from longdraft.runtime.chat.transcript import ParseSettings, Transcript
from longdraft.runtime.generation.events import Event, Finished, Logprobs, PromptLogprobs, PromptProgress, Stats, Token
from longdraft.runtime.generation.text_stream import TextStream
from longdraft.runtime.request import Request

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


class Choice:
    def __init__(self, index: int, request: Request, parsing: ParseSettings, stops: tuple[str, ...]) -> None:
        """Stop strings count only in the answer, so they are matched here and not in the worker."""
        self.index = index
        self.request = request
        self.parsing = parsing
        self.blocks: list[Block] = []
        self.tokens: list[Token] = []
        self.prompt_logprobs: dict[int, Logprobs] = {}  # by position
        self.cached_tokens = 0
        self.thought_tokens = 0
        self.stop_string: str | None = None
        self.notes: list[str] = []
        self.finished: Finished | None = None
        self._stops = stops
        self._answer = TextStream(stops)
        self._transcript = Transcript(parsing)
        self._copied_thoughts = parsing.parser(True, reads_calls=False) if parsing.format == "deepseek-legacy" else None
        self._open: Block | None = None
        self._changes: list[Change] = []
        self._has_begun = False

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

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def text_of(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.blocks if block.kind == kind)

    def take(self, event: Event) -> Update | None:
        if isinstance(event, PromptProgress) and not self._has_begun:
            self._has_begun = True
            self.cached_tokens = event.tokens_read
        elif isinstance(event, PromptLogprobs):
            self.prompt_logprobs.update(enumerate(event.logprobs, event.first))
        elif isinstance(event, Token) and self.stop_string is None:
            self.tokens.append(event)
            if self._transcript.is_thinking:
                self.thought_tokens += 1
            self._push(event.text, is_last=False)
            return self._update(event)
        elif isinstance(event, Finished):
            self._finish(event)
            return self._update(None)
        return None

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

    def _update(self, token: Token | None) -> Update:
        changes, self._changes = self._changes, []
        return Update(token, changes)

    def _finish(self, finished: Finished) -> None:
        self.finished = finished
        if self.stop_string is None:
            self._push(finished.text, is_last=True)
        self._release_answer()
        self._close_block()
        if finished.stats.fallback:
            self.notes.append(f"since an earlier failure, the model runs {finished.stats.fallback}")
        schema = self.request.schema
        if self.ending == "eos" and schema is not None and (fault := self._transcript.schema_fault(schema)):
            self.notes.append(fault)

    def _push(self, text: str, is_last: bool) -> None:
        pieces = self._transcript.push(text, is_last)
        if self._copied_thoughts:
            copies = self._copied_thoughts.push(text, is_last)
            pieces = [*(piece for piece in copies if isinstance(piece, Text) and piece.kind == "thought"), *pieces]
        for piece in pieces:
            if self.stop_string is None:
                self._take_piece(piece)

    def _take_piece(self, piece: Piece) -> None:
        match piece:
            case Text("answer", text):
                self._add_answer(text)
            case Text("thought", text):
                self._release_answer()
                self._add("thought", text)
            case CallStart(name):
                self._release_answer()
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
                    self._add_answer(text)

    def _add_answer(self, text: str) -> None:
        self._add("answer", self._answer.push(text.encode()))
        self.stop_string = self._answer.stopped

    def _release_answer(self) -> None:
        """What was held back as the possible start of a stop string."""
        self._add("answer", self._answer.flush())
        self._answer = TextStream(self._stops)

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

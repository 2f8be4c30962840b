"""Splits a reply into thoughts, answer and tool calls as it streams.

How the text is cut changes no call and no answer. It changes only how much of a malformed call is announced.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from longdraft.gguf_loader.reply_formats import COMMON_CALL_FORMATS, THINK, CallFormat, ThoughtFormat
from longdraft.runtime.chat.strict_json import parse_json
from longdraft.runtime.chat.tool_calls import BadCall, BlockReader, Call, starts_of
from longdraft.runtime.chat.tools import Tools

_LONG_BLOCK = 160  # characters. A shorter block is announced only once it is whole, so a broken one can stay text.


@dataclass(frozen=True)
class Text:
    kind: Literal["thought", "answer", "markup"]  # markup is a call as it is written, with the space around it
    text: str


@dataclass(frozen=True)
class CallStart:
    """Announces a call of a known tool. The block's `Call`s, or its `BadCall`, come after all its arguments."""

    name: str


@dataclass(frozen=True)
class CallArguments:
    text: str  # the next piece of their JSON


Piece = Text | CallStart | CallArguments | Call | BadCall


def _split(text: str, tags: Iterable[str]) -> tuple[str, str]:
    """What is safe to pass on, and what must wait: white space at the end, and then a tag or the start of one."""
    cut = len(text)
    for tag in tags:
        starts = (i for i in range(max(len(text) - len(tag), 0), len(text)) if tag.startswith(text[i:]))
        cut = min(cut, text.index(tag) if tag in text else next(starts, cut))
    cut = len(text[:cut].rstrip())
    return text[:cut], text[cut:]


class _Block:
    """A block of calls that is being read, and how much of it has been passed on."""

    def __init__(self, reader: BlockReader, space: str, is_certain: bool, tools: Tools) -> None:
        self.reader = reader
        self.space = space  # before it
        self.is_certain = is_certain  # if not, and it cannot be read, it is ordinary text
        self.has_ended = False
        self._tools = tools
        self._shown = 0  # characters, with the space
        self._announced: list[int] = []  # for each call, the pieces of its arguments

    @property
    def names_are_known(self) -> bool:
        return self.reader.has_name and all(call.name in self._tools for call in self.reader.calls if call.name)

    def markup(self, end: int) -> Text:
        """What has not been shown yet, up to this position."""
        start = max(self._shown - len(self.space), 0)
        text = self.space[self._shown :] + self.reader.cursor.text[start:end]
        self._shown += len(text)
        return Text("markup", text)

    def announcements(self) -> list[Piece]:
        pieces: list[Piece] = []
        for index, call in enumerate(self.reader.calls):
            if call.name is None:
                break
            if index == len(self._announced):
                self._announced.append(0)
                pieces.append(CallStart(call.name))
            if text := "".join(call.arguments[self._announced[index] :]):
                pieces.append(CallArguments(text))
            self._announced[index] = len(call.arguments)
        return pieces

    def verdict(self) -> list[Call] | list[BadCall]:
        text = self.space + self.reader.cursor.text[: self.reader.cursor.position]
        if self.reader.error:
            return [BadCall("malformed", self.reader.error, text)]
        calls = [Call(call.name or "", parse_json("".join(call.arguments))) for call in self.reader.calls]
        for call in calls:
            if fault := self._tools.fault(call.name, call.arguments):
                return [BadCall(*fault, text)]
        return calls


class ReplyParser:
    def __init__(
        self,
        splits: bool,
        thinking: bool | None,
        tools: Tools | None,
        thought: ThoughtFormat = THINK,
        calls: tuple[CallFormat, ...] = COMMON_CALL_FORMATS,
    ) -> None:
        """`thinking` tells whether the prompt ends inside a thought, or is None if the reply may open one."""
        self.is_thinking = bool(thinking)
        self._splits = splits
        self._tools = tools
        self._thought = thought
        self._starts = starts_of(calls) if tools else {}
        self._headers: tuple[str, ...] = ()  # the tags that can stand in an answer
        if thought.next_message:
            self._headers = thought.opening, thought.closing, thought.next_message, thought.answer_opening
            self._headers += thought.other_headers
        if thought.call_header and tools:
            self._headers += tuple(map(thought.call_header.format, tools.schemas))
        self._may_open_thought = thinking is None
        self._skips_space = bool(thinking) and splits  # after a tag
        self._is_after_call = False
        self._is_complete = False
        self._held = ""
        self._block: _Block | None = None
        self._pieces: list[Piece] = []

    def push(self, text: str, is_last: bool = False) -> list[Piece]:
        self._held += text
        self._is_complete = is_last
        while self._read_block(self._block) if self._block else self._read_text():
            pass
        if is_last:
            self._flush()
        pieces, self._pieces = self._pieces, []
        return [piece for piece in pieces if not isinstance(piece, Text) or piece.text]

    def _flush(self) -> None:
        if self.is_thinking and self._splits:
            self._emit(self._held.rstrip())
        elif self._is_after_call and self._held.isspace():
            self._pieces.append(Text("markup", self._held))
        else:
            self._emit(self._held)
        self._held = ""

    def _emit(self, text: str) -> None:
        if text:
            self._is_after_call = False
            self._pieces.append(Text("thought" if self.is_thinking and self._splits else "answer", text))

    def _read_text(self) -> bool:
        """Return whether there is more to do with the text so far."""
        if self._skips_space:
            self._held = self._held.lstrip()
            self._skips_space = not self._held
        if self._may_open_thought:
            return self._read_first_words()
        tags = [self._thought.closing] if self.is_thinking else list(self._headers)
        tags += self._starts
        safe, self._held = _split(self._held, tags) if tags else (self._held, "")
        self._emit(safe)
        tag = next(filter(self._held.lstrip().startswith, tags), None)
        if tag in self._starts:
            self._open_block(tag)
        elif tag:
            self._pass_tag(tag)
        return tag is not None

    def _read_first_words(self) -> bool:
        text, opening = self._held.lstrip(), self._thought.opening
        if text.startswith(opening):
            self._pass_tag(opening)
        elif opening.startswith(text):
            return False
        self._may_open_thought = False
        return True

    def _pass_tag(self, tag: str) -> None:
        space, _, self._held = self._held.partition(tag)
        self.is_thinking = tag == self._thought.opening
        self._skips_space = self._splits
        if not self._splits:
            self._emit(space + tag)

    def _open_block(self, tag: str) -> None:
        assert self._tools
        starts, space = self._starts[tag], self._held[: self._held.index(tag)]
        self._held = self._held.removeprefix(space)
        is_certain = bool(starts[0].opening) and not self.is_thinking  # a thought may just mention the tag
        self._block = _Block(BlockReader(starts, self._tools), space, is_certain, self._tools)

    def _read_block(self, block: _Block) -> bool:
        reader, cursor = block.reader, block.reader.cursor
        text, self._held = self._held, ""
        if block.has_ended:
            cursor.text += text
        else:
            block.has_ended = reader.push(text, self._is_complete)
        is_whole = block.has_ended and not reader.error
        may_stream = cursor.position > _LONG_BLOCK and not self.is_thinking  # a thought may only sketch a call
        if block.names_are_known and not reader.error and (is_whole or may_stream):
            block.is_certain = True
            self._pieces += block.announcements()
        if not block.has_ended:
            if block.is_certain and block.names_are_known:
                self._pieces.append(block.markup(cursor.position))
            return False
        if not block.is_certain:
            self._emit(block.space + cursor.text[0])
            self._block, self._held = None, cursor.text[1:]
            return True
        if reader.error and not self._skip_to_end(block):
            return False
        verdict = block.verdict()
        self._pieces += [block.markup(cursor.position), *verdict]
        self._is_after_call = isinstance(verdict[0], Call)
        self._block, self._held = None, cursor.text[cursor.position :]
        return True

    def _skip_to_end(self, block: _Block) -> bool:
        """A malformed block reaches to its closing tag, or else to the reply's end. Return whether that has come."""
        cursor, start = block.reader.cursor, block.reader.start
        closing = start.format.closing.strip("\n]")
        ends = []
        if closing and (found := cursor.text.find(closing, cursor.position)) >= 0:
            ends.append(found + len(closing))
        # If it names no tool, the answer may have only mentioned the tag. A real call can follow.
        if not block.names_are_known and (found := cursor.text.find(start.opening, 1)) >= 0:
            ends.append(found)
        if not ends and not self._is_complete:
            return False
        cursor.position = min(ends, default=len(cursor.text))
        return True

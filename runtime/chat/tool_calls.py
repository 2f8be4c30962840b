"""Reads one block of tool calls while it arrives. Nothing is repaired: a block is taken whole, or reported."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from longdraft.gguf_loader.reply_formats import CallFormat, JsonArguments, JsonCall, TaggedArguments
from longdraft.runtime.chat.argument_readers import LONGEST_NAME, KeywordReader, TaggedReader, copy_json
from longdraft.runtime.chat.cursor import Cursor, Reading
from longdraft.runtime.chat.strict_json import parse_json
from longdraft.runtime.chat.tools import Tools


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class BadCall:
    kind: str  # malformed, unknown_name or schema
    error: str
    text: str


@dataclass
class WrittenCall:
    """A call so far."""

    name: str | None = None
    arguments: list[str] = field(default_factory=list)  # pieces of JSON


class Start(NamedTuple):
    """A way for a block to begin."""

    format: CallFormat
    opening: str  # empty if the block begins with its first call. It may then be ordinary text.


def starts_of(formats: tuple[CallFormat, ...]) -> dict[str, list[Start]]:
    """By the text that shows them. Models sometimes leave out the opening before a call that has tags of its own."""
    starts: dict[str, list[Start]] = {}
    for each in dict.fromkeys(formats):
        for opening in (each.opening, *each.other_openings):
            starts.setdefault(opening or "{", []).append(Start(each, opening))
        if isinstance(each.arguments, TaggedArguments) and each.call_opening:
            starts.setdefault(each.call_opening.strip(), []).append(Start(each, ""))
    return starts


class BlockReader:
    def __init__(self, starts: list[Start], tools: Tools) -> None:
        """The starts are tried in turn, until one gets as far as a tool's name."""
        self.cursor = Cursor()
        self.calls: list[WrittenCall] = []
        self.error: str | None = None
        self.start = starts[0]
        self._tools = tools
        self._reading = self._read_any(starts)

    @property
    def has_name(self) -> bool:
        return bool(self.calls) and self.calls[0].name is not None

    def push(self, text: str, is_last: bool) -> bool:
        """Return whether the block has ended, or has turned out to be malformed."""
        self.cursor.text += text
        self.cursor.is_complete = is_last
        try:
            next(self._reading)
        except StopIteration:
            return True
        return False

    def _read_any(self, starts: list[Start]) -> Reading[None]:
        failures = []
        for start in starts:
            self.start, self.calls, self.cursor.position = start, [], len(start.opening)
            try:
                yield from self._read_block(start.format)
                return
            except ValueError as error:
                failures.append((self.cursor.position, str(error)))
                if self.has_name:
                    del failures[:-1]
                    break
        self.cursor.position, self.error = max(failures, key=lambda failure: failure[0])

    def _read_block(self, form: CallFormat) -> Reading[None]:
        cursor = self.cursor
        yield from cursor.expect(form.after_opening)
        while True:
            yield from cursor.expect(form.call_opening)
            self.calls.append(call := WrittenCall())
            yield from self._read_call(form, call)
            yield from cursor.expect(form.call_closing)
            if not isinstance(parse_json("".join(call.arguments)), dict):
                raise ValueError("its arguments are not an object")
            if (yield from cursor.accept(form.closing)):
                return
            if not (yield from self._has_next_call(cursor.position)):
                raise ValueError(f"it does not end in {form.closing.strip()}")
            yield from cursor.expect(form.separator or "")

    def _has_next_call(self, position: int) -> Reading[bool]:
        form = self.start.format
        markup = f"{form.separator or ''} {form.call_opening}"
        return bool(markup.strip()) and (yield from self.cursor.end_of(markup, position)) is not None

    def _ends_call(self, position: int) -> Reading[bool]:
        form = self.start.format
        end = yield from self.cursor.end_of(form.call_closing, position)
        if end is None:
            return False
        return (yield from self.cursor.end_of(form.closing, end)) is not None or (yield from self._has_next_call(end))

    def _read_call(self, form: CallFormat, call: WrittenCall) -> Reading[None]:
        syntax, write = form.arguments, call.arguments.append
        if isinstance(syntax, JsonCall):
            yield from self._read_json_call(syntax, call)
            return
        call.name = name = yield from self._read_name(form)
        if isinstance(syntax, JsonArguments):
            yield from copy_json(self.cursor, write)
        elif isinstance(syntax, TaggedArguments):
            types_of = partial(self._tools.types_of, name)
            yield from TaggedReader(self.cursor, syntax, self._ends_call, types_of, self._tools.keys).read(write)
        else:
            yield from KeywordReader(self.cursor, syntax, write).read(form.call_closing)

    def _read_name(self, form: CallFormat) -> Reading[str]:
        cursor = self.cursor
        yield from cursor.skip_space()
        name = yield from cursor.take_until(
            f"{form.name_closing[:1]}{form.name_closing.strip()[:1]}\n<{{[", LONGEST_NAME
        )
        if not name.strip():
            raise ValueError("the tool's name is missing")
        if not form.header_end:
            yield from cursor.expect(form.name_closing)
            return name.strip()
        limit = cursor.position + LONGEST_NAME
        while not (yield from cursor.accept(form.header_end)):
            if (yield from cursor.take()) == "\n" or cursor.position > limit:
                raise ValueError(f"{form.header_end} is missing")
        return name.strip()

    def _read_json_call(self, syntax: JsonCall, call: WrittenCall) -> Reading[None]:
        cursor, refusal = self.cursor, ValueError(f'expected only a "name" and an object of "{syntax.key}"')
        yield from cursor.expect("{")
        while True:
            key = yield from self._read_json()
            yield from cursor.expect(":")
            if key in (syntax.key, "arguments") and not call.arguments:
                yield from copy_json(cursor, call.arguments.append)
            elif key == "name" and call.name is None and isinstance(name := (yield from self._read_json()), str):
                call.name = name
            elif key in ("id", "type"):
                yield from self._read_json()
            else:
                raise refusal
            if not (yield from cursor.accept(",")):
                break
        yield from cursor.expect("}")
        if call.name is None or call.arguments[:1] != ["{"]:
            raise refusal

    def _read_json(self) -> Reading[Any]:
        pieces: list[str] = []
        yield from copy_json(self.cursor, pieces.append)
        return parse_json("".join(pieces))

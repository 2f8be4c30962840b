"""Reads a call's arguments in a family's own syntax, and writes them as JSON while they arrive."""

import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

from longdraft.gguf_loader.reply_formats import KeywordArguments, TaggedArguments
from longdraft.runtime.chat.cursor import Cursor, Reading
from longdraft.runtime.chat.schemas import type_of
from longdraft.runtime.chat.strict_json import MAX_DEPTH, parse_json

Write = Callable[[str], None]

LONGEST_NAME = 256
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as many templates write such values
_OUTSIDE_STRINGS = frozenset('{}[],:"+-.0123456789eEtrufalsn \t\r\n')
_ESCAPES = {"n": "\\n", "t": "\\t", "r": "\\r", "b": "\\b", "f": "\\f", "u": "\\u", "\\": "\\\\"}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _escaped(text: str) -> str:
    return _json(text)[1:-1]


def copy_json(cursor: Cursor, write: Write) -> Reading[None]:
    """One object, array or string. This only finds its end; the caller parses it."""
    yield from cursor.skip_space()
    if (yield from cursor.peek()) not in '{["':
        raise ValueError("JSON is missing")
    depth, in_string = 0, False
    while True:
        character = yield from cursor.peek()
        if character < " " if in_string else character not in _OUTSIDE_STRINGS:
            raise ValueError(f"its JSON cannot go on with {character!r}")
        write((yield from cursor.take(2 if character == "\\" else 1)))
        if character == '"':
            in_string = not in_string
        elif not in_string:
            depth += (character in "{[") - (character in "}]")
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        if not depth and not in_string:
            return


def _copy_raw(
    cursor: Cursor, write: Write, closing: str, is_end: Callable[[int], Reading[bool]] | None = None
) -> Reading[None]:
    """Text up to the closing tag, which is skipped. `is_end` looks at what follows a tag, which may be mere text."""
    tag, searched = closing.lstrip("\n"), cursor.position
    while True:
        found = cursor.text.find(tag, searched)
        if found < 0:
            searched = max(searched, len(cursor.text) - len(tag))
            write((yield from cursor.take(max(searched - 1 - cursor.position, 0))))  # a newline may belong to the tag
            if cursor.is_complete:
                cursor.position = len(cursor.text)
                raise ValueError("a value, or the call after it, is not closed")
            yield from cursor.wait()
        elif is_end is None or (yield from is_end(found + len(tag))):
            write(cursor.text[cursor.position : found].removesuffix(closing.removesuffix(tag)))
            cursor.position = found + len(tag)
            return
        else:
            searched = found + len(tag)


def _typed(text: str, types: frozenset[str]) -> Any:
    """The value of an argument that was written with no quotes: JSON where the schema allows, or else the text."""
    with contextlib.suppress(ValueError):
        value = parse_json(_PYTHON_WORDS.get(text.strip(), text))
        if not isinstance(value, str) and (type_of(value) in types or "string" not in types):
            return value
    return text


class TaggedReader:
    def __init__(
        self,
        cursor: Cursor,
        syntax: TaggedArguments,
        ends_call: Callable[[int], Reading[bool]],
        types_of: Callable[[str], frozenset[str]],
        known_keys: frozenset[str],
    ) -> None:
        self._cursor = cursor
        self._syntax = syntax
        self._ends_call = ends_call
        self._types_of = types_of
        self._known_keys = known_keys
        self._key_end = syntax.text_opening[0]

    def read(self, write: Write) -> Reading[None]:
        write("{")
        comma = ""
        while (yield from self._cursor.accept(self._syntax.key_opening)):
            key = yield from self._cursor.take_until(f"{self._key_end}\n", LONGEST_NAME)
            write(f"{comma}{_json(key)}: ")
            start = self._cursor.position
            yield from self._value(key, write)
            self._check_closed(self._cursor.text[start : self._cursor.position])
            comma = ", "
        write("}")

    def _value(self, key: str, write: Write) -> Reading[None]:
        cursor, syntax, pieces = self._cursor, self._syntax, list[str]()
        if syntax.json_opening and (yield from cursor.accept(syntax.json_opening)):
            yield from _copy_raw(cursor, pieces.append, syntax.value_closing, self._ends_value)
            write(_json(parse_json("".join(pieces))))
            return
        yield from cursor.expect(syntax.text_opening)
        if syntax.text_opening.endswith("\n") and (yield from cursor.peek()) == "\n":
            cursor.position += 1
        types = self._types_of(key)
        if syntax.json_opening or types <= {"string"} or ("string" in types and not (yield from self._may_be_json())):
            write('"')
            yield from _copy_raw(cursor, lambda text: write(_escaped(text)), syntax.value_closing, self._ends_value)
            write('"')
        else:
            yield from _copy_raw(cursor, pieces.append, syntax.value_closing, self._ends_value)
            write(_json(_typed("".join(pieces), types)))

    def _may_be_json(self) -> Reading[bool]:
        first = yield from self._cursor.peek()
        return first.isspace() or first in "{[-0123456789tfnTFN"

    def _ends_value(self, position: int) -> Reading[bool]:
        has_next = (yield from self._cursor.end_of(self._syntax.key_opening, position)) is not None
        return has_next or (yield from self._ends_call(position))

    def _check_closed(self, written: str) -> None:
        """A value that lacks its closing tag runs on through the next argument."""
        keys = re.findall(f"{re.escape(self._syntax.key_opening)}([^{self._key_end}\n]*)", written)
        if self._known_keys.intersection(keys):
            raise ValueError("a parameter is not closed")


class KeywordReader:
    def __init__(self, cursor: Cursor, syntax: KeywordArguments, write: Write) -> None:
        self._cursor = cursor
        self._syntax = syntax
        self._write = write

    def read(self, closing: str) -> Reading[None]:
        """It stops before the closing bracket."""
        yield from self._items("{}", closing, self._syntax.assignment, 0)

    def _items(self, brackets: str, closing: str, assignment: str | None, depth: int) -> Reading[None]:
        cursor, comma = self._cursor, ""
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        self._write(brackets[0])
        while (yield from cursor.end_of(closing, cursor.position)) is None:
            self._write(comma)
            if assignment:
                yield from self._key(assignment)
            yield from self._value(depth)
            if not (yield from cursor.accept(",")):
                break
            comma = ", "
        self._write(brackets[1])

    def _key(self, assignment: str) -> Reading[None]:
        if not (yield from self._string()):
            self._write(_json((yield from self._cursor.take_until(f"{assignment}\n", LONGEST_NAME)).strip()))
        yield from self._cursor.expect(assignment)
        self._write(": ")

    def _value(self, depth: int) -> Reading[None]:
        for brackets, assignment in (("[]", None), ("{}", ":")):
            if (yield from self._cursor.accept(brackets[0])):
                yield from self._items(brackets, brackets[1], assignment, depth + 1)
                yield from self._cursor.expect(brackets[1])
                return
        if not (yield from self._string()):
            word = (yield from self._cursor.take_until(",)]}", LONGEST_NAME)).strip()
            self._write(_json(parse_json(_PYTHON_WORDS.get(word, word))))

    def _string(self) -> Reading[bool]:
        """Return False if no string stands here."""
        cursor, write, raw_quote = self._cursor, self._write, self._syntax.raw_quote
        yield from cursor.skip_space()
        if raw_quote and (yield from cursor.accept(raw_quote)):
            write('"')
            yield from _copy_raw(cursor, lambda text: write(_escaped(text)), raw_quote)
        elif (quote := (yield from cursor.peek())) in "\"'":
            write('"')
            cursor.position += 1
            while (character := (yield from cursor.take())) != quote:
                if character == "\\":
                    write(_unescaped((yield from cursor.take())))
                else:
                    write(_escaped(character))
        else:
            return False
        write('"')
        return True


def _unescaped(character: str) -> str:
    """The JSON for a backslash and this character. As in Python, an unknown escape keeps its backslash."""
    if character in "\"'/":
        return _escaped(character)
    return _ESCAPES.get(character) or _escaped(f"\\{character}")

"""Reads the calls in one block of markup. Nothing is repaired: a block is taken whole, or reported."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from runtime.chat.markup import CALLS, DSML
from runtime.chat.strict_json import parse_json

if TYPE_CHECKING:
    from runtime.chat.tools import Tools


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class BadCall:
    kind: str  # malformed, unknown_name or schema
    error: str
    text: str


_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>(.*?)</function>(?=\s*(?:<function=|\Z))", re.S)
_PARAMETER = re.compile(r"\s*<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>", re.S)
_INVOKE = re.compile(rf'\s*<{DSML}invoke name="([^"]+)">(.*?)</{DSML}invoke>', re.S)
_DSML_PARAMETER = re.compile(rf'\s*<{DSML}parameter name="([^"]+)" string="(true|false)">(.*?)</{DSML}parameter>', re.S)


def read_calls(block: str, opening: str, tools: Tools) -> list[Call] | list[BadCall]:
    try:
        if not block.endswith(CALLS[opening]):
            raise ValueError(f"it does not end in {CALLS[opening]}")
        body = block[len(opening) : -len(CALLS[opening])]
        form = _dsml_calls if DSML in opening else _function_calls if body.lstrip().startswith("<") else _json_calls
        if not (calls := list(form(body, tools))):
            raise ValueError("it is empty")
    except ValueError as error:
        return [BadCall("malformed", str(error), block)]
    fault = next(filter(None, (tools.fault(call.name, call.arguments) for call in calls)), None)
    return [BadCall(*fault, block)] if fault else calls


def _each(pattern: re.Pattern[str], text: str, what: str) -> Iterator[tuple[str, ...]]:
    """The matches, which must cover the text."""
    position = 0
    while match := pattern.match(text, position):
        yield match.groups()
        position = match.end()
    if rest := text[position:].strip():
        raise ValueError(f"expected a whole {what} at {rest[:40]!r}")


def _arguments(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(arguments := dict(pairs)) < len(pairs):
        raise ValueError("a parameter appears twice")
    return arguments


def _json_calls(body: str, _: Tools) -> Iterator[Call]:
    match parse_json(body):
        case {"name": str(name), "arguments": dict(arguments), **rest} if not rest:
            yield Call(name, arguments)
        case _:
            raise ValueError('expected only a "name" and an object of "arguments"')


def _function_calls(body: str, tools: Tools) -> Iterator[Call]:
    for name, inside in _each(_FUNCTION, body, "function"):
        pairs = list(_each(_PARAMETER, inside, "parameter"))
        if any("\n<parameter=" in text for _, text in pairs):
            raise ValueError("a parameter is not closed")
        yield Call(name, _arguments([(key, tools.typed(name, key, text)) for key, text in pairs]))


def _dsml_calls(body: str, _: Tools) -> Iterator[Call]:
    for name, inside in _each(_INVOKE, body, "invoke"):
        found = list(_each(_DSML_PARAMETER, inside, "parameter"))
        if any(DSML in text for *_, text in found):
            raise ValueError("a parameter is not closed")
        yield Call(name, _arguments([(key, x if is_text == "true" else parse_json(x)) for key, is_text, x in found]))

"""Sends a reply as JSON without stalling the streams.

The standard encoder holds the interpreter's lock until it is done, which takes seconds for many log probabilities.
"""

import json
from collections.abc import Iterator
from typing import Any

from starlette.responses import JSONResponse

_ITEMS_AT_ONCE = 64  # of a long array
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def _pieces(value: Any) -> Iterator[str]:
    """The keys of every object are texts."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{_encode(key)}:"
            yield from _pieces(item)
        yield "}"
    elif isinstance(value, list) and value:
        has_large_items = isinstance(value[0], dict) and "index" in value[0]  # these are choices
        step = 1 if has_large_items else _ITEMS_AT_ONCE
        for start in range(0, len(value), step):
            yield "," if start else "["
            if has_large_items:
                yield from _pieces(value[start])
            else:
                yield _encode(value[start : start + step])[1:-1]
        yield "]"
    else:
        yield _encode(value)


class LargeJsonResponse(JSONResponse):
    """Make it in a thread."""

    def render(self, content: Any) -> bytes:
        return b"".join([piece.encode() for piece in _pieces(content)])

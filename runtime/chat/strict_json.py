"""JSON that any other program would read in the same way."""

import json
import re
from typing import Any

MAX_DEPTH = 100

_SURROGATE = re.compile("[\ud800-\udfff]")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.60} appears twice")
        found[key] = value
    return found


def _depth(value: Any) -> int:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(_depth, inner), default=0)


def _place_of_surrogate(value: Any, place: str = "") -> str | None:
    if isinstance(value, str):
        return place if _SURROGATE.search(value) else None
    if isinstance(value, dict):
        inner = [(f"{place}.{key!a}".replace("'", ""), each) for key, item in value.items() for each in (key, item)]
    else:
        inner = [(f"{place}[{index}]", each) for index, each in enumerate(value)] if isinstance(value, list) else []
    return next((found for name, each in inner if (found := _place_of_surrogate(each, name)) is not None), None)


def _surrogate_error(value: Any) -> ValueError:
    place = f"${_place_of_surrogate(value):.100}"
    if message := re.match(r"\$(?:\.body)?(?:\.messages|\.input)?\[([0-9]+)\]\.(content|output)", place):
        place = f"message {int(message[1]) + 1}, at {place},"
    return HalfCharacter(f"{place} holds half of a character, such as a cut emoji; lone surrogates are not text")


class HalfCharacter(ValueError):
    pass


def parse_json(text: str, mends: bool = False) -> Any:
    """Raises ValueError, also for a repeated key, a number that is not finite, or half of a surrogate pair.

    With `mends`, such a half becomes U+FFFD instead.
    """
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} deep")
    try:
        value = json.loads(text, object_pairs_hook=_object)
        if _depth(value) > MAX_DEPTH:
            raise too_deep
    except RecursionError:
        raise too_deep from None
    written = json.dumps(value, allow_nan=False, ensure_ascii=False)
    if not _SURROGATE.search(written):
        return value
    if not mends:
        raise _surrogate_error(value)
    return json.loads(_SURROGATE.sub("\ufffd", written))

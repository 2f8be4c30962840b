"""JSON that any other program would read in the same way."""

import json
from typing import Any

MAX_DEPTH = 100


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


def parse_json(text: str) -> Any:
    """Raises ValueError, also for a repeated key, a number that is not finite, or half of a surrogate pair."""
    too_deep = ValueError(f"it is nested more than {MAX_DEPTH} deep")
    try:
        value = json.loads(text, object_pairs_hook=_object)
        if _depth(value) > MAX_DEPTH:
            raise too_deep
    except RecursionError:
        raise too_deep from None
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value

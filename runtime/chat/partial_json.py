"""Reads arguments that may have been cut off."""

from typing import Any


def arguments_so_far(text: str) -> dict[str, Any]:
    """The values that are whole, as Anthropic's SDK reads them from a stream. Empty if the text is not an object."""
    from pydantic_core import from_json  # it is slow to import, and rarely needed

    try:
        arguments = from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}

"""Lays out rows of figures for a terminal."""

from typing import Any


def table(rows: list[dict[str, Any]]) -> str:
    """The keys are the headings. A row may lack some."""
    headings = list(dict.fromkeys(key for row in rows for key in row))
    lines = [headings, *([str(row.get(heading, "")) for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines) if rows else ""

"""Lays out figures for a terminal: tables, their captions, and sizes."""

import textwrap
from typing import Any

from tqdm import tqdm

_CAPTION_WIDTH = 100


def paragraph(text: str) -> str:
    """Wrap the text, but never inside a flag or a path."""
    return textwrap.fill(text, _CAPTION_WIDTH, break_long_words=False, break_on_hyphens=False)


def table(rows: list[dict[str, Any]]) -> str:
    """The keys are the headings. A row may lack some."""
    headings = list(dict.fromkeys(key for row in rows for key in row))
    lines = [headings, *([str(row.get(heading, "")) for heading in headings] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines) if rows else ""


def captioned_table(caption: str, rows: list[dict[str, Any]]) -> str:
    """A table, indented under the sentences that explain it. With no rows, the result is empty."""
    if not rows:
        return ""
    return f"{paragraph(caption)}\n{textwrap.indent(table(rows), '  ')}"


def size_text(nbytes: int) -> str:
    """In decimal units, as on the hub and in a download's progress bar."""
    return tqdm.format_sizeof(nbytes, "B") if nbytes >= 1000 else f"{nbytes}B"

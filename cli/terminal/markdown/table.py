"""Draws a Markdown table with Rich."""

import io
import re

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from longdraft.cli.terminal.markdown.inline import parse

_RULE = re.compile(r"\s*\|[\s:|-]*-[\s:|-]*")
_NARROWEST_COLUMN = 8


def _cells(row: str) -> list[str]:
    inner = row.strip().removeprefix("|").removesuffix("|")
    return [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", inner)]


def drawn_table(rows: list[str], width: int) -> str | None:
    """Return None if the rows are not a table, or have more columns than fit."""
    if len(rows) < 2 or not _RULE.fullmatch(rows[1]):
        return None
    header, rule, *body = map(_cells, rows)
    if max(map(len, (header, *body))) * _NARROWEST_COLUMN > width or any(len(row) > len(header) for row in body):
        return None
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title, dashes in zip(header, rule + [""] * len(header), strict=False):
        is_right = dashes.endswith(":") and not dashes.startswith(":")
        table.add_column(Text.assemble(*parse(title)[0]), justify="right" if is_right else "left", overflow="fold")
    for row in body:
        table.add_row(*(Text.assemble(*parse(cell)[0]) for cell in row))
    out = io.StringIO()
    Console(file=out, width=width, height=25, force_terminal=True, color_system="standard").print(table)
    return out.getvalue()

"""Reads a CSV or TSV table as a spreadsheet saves it. Each row gives the fields of one batch line."""

import contextlib
import csv
import re
import sys
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, TextIO

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note_once
from longdraft.runtime.chat.strict_json import parse_json
from longdraft.runtime.requests.fields import LINE_FIELDS, NUMBER, SWITCH, WHOLE

_DELIMITERS = ",", ";", "\t"
_NO_DELIMITER = "\0"  # for a table of one column. No text that has been read holds this character.
_ROWS_TO_SEARCH = 20  # for the header, which may follow a title
_JSON_COLUMNS = "messages", "tools", "json_schema", "logit_bias"
_SWITCHES = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Header(NamedTuple):
    rows_above: int
    names: list[str]
    delimiter: str
    is_spaced: bool  # whether a space follows each delimiter, as in a table that was typed


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    fault: str


def column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('"').lower())


def find_header(text: TextIO) -> Header | None:
    """Of the first rows that name a prompt column, by any delimiter, the one that names the most fields."""
    csv.field_size_limit(sys.maxsize)
    found = []
    for delimiter in _DELIMITERS:
        text.seek(0)
        rows = csv.reader(text, delimiter=delimiter)
        for index, cells in enumerate(islice(rows, _ROWS_TO_SEARCH)):
            names = list(map(column_name, cells))
            if "prompt" not in names and "messages" not in names:
                continue
            if len(names) == 1:
                found.append(Header(index, names, _NO_DELIMITER, is_spaced=False))
            else:
                found.append(Header(index, names, delimiter, all(cell.startswith(" ") for cell in cells[1:])))
    return max(found, key=_likelihood, default=None)


def _likelihood(header: Header) -> tuple[int, int, int]:
    known = {"id", "prompt", *_JSON_COLUMNS, *LINE_FIELDS}.intersection(header.names)
    return len(known), -header.rows_above, len(header.names)


def read_rows(text: TextIO, header: Header, origin: str) -> Iterator[Row]:
    """Empty rows and cells are left out. With no `id` column, the rows that are left are numbered from 1."""
    if twice := next((name for name in header.names if name and header.names.count(name) > 1), None):
        raise BadInput(f"{origin} has two columns named {twice!r:.60}. Rename one.")
    for number, (line, cells) in enumerate(_filled_rows(text, header, origin), 1):
        named = zip(header.names, cells, strict=False)
        fields = {name: _typed(name, cell) for name, cell in named if name and cell.strip(" ")}
        if header.delimiter == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
            note_once(
                f"the quotes on line {line} of {origin} enclose several lines with tabs, which are read as one cell"
            )
        if "id" not in header.names:
            fields["id"] = number
        fault = ""
        if any(cell.strip() for cell in cells[len(header.names) :]):
            fault = f"The row has more cells than the header. Put text that holds {header.delimiter!r} in quotes."
        elif "id" not in fields:
            fault = 'The row has no "id".'
        yield Row(line, fields, fault)


def _filled_rows(text: TextIO, header: Header, origin: str) -> Iterator[tuple[int, list[str]]]:
    """The rows under the header, each with the line on which it starts."""
    text.seek(0)
    rows = csv.reader(text, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
    line = 1
    try:
        for index, cells in enumerate(rows):
            if index > header.rows_above and any(cell.strip() for cell in cells):
                yield line, cells
            line = rows.line_num + 1
    except csv.Error as error:
        raise BadInput(
            f"The row on line {line} of {origin} has a stray quote ({error}). "
            "Put such a cell in quotes, and double each quote inside it."
        ) from error


def _typed(column: str, cell: str) -> Any:
    """A cell that does not fit its column stays text, and is refused as it would be on a JSON line."""
    word, kind = cell.strip(), LINE_FIELDS[column][1] if column in LINE_FIELDS else None
    # "1,000" and "1.000" are left alone, since either may mean one or a thousand.
    if (kind is WHOLE or column == "logprobs") and (match := re.fullmatch(r"([-+]?[0-9]{1,18})([.,]00?)?", word)):
        return int(match[1])
    if kind is SWITCH:
        return _SWITCHES.get(word.lower(), cell)
    with contextlib.suppress(ValueError):
        if kind is NUMBER:
            return float(word.replace(",", "."))
        if column in _JSON_COLUMNS:
            return parse_json(word)
    return word if column == "id" else cell

"""Reads the items of a batch: our own JSON lines, OpenAI's, or the rows of a table."""

import difflib
import hashlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note_once
from longdraft.runtime.batch import table
from longdraft.runtime.batch.disk_map import DiskMap
from longdraft.runtime.batch.openai_lines import TEXT, OpenAiLine, is_openai_line, translated
from longdraft.runtime.batch.results import EarlierReply, key_of
from longdraft.runtime.chat.chat_input import ChatInput, as_tools
from longdraft.runtime.chat.messages import read_messages
from longdraft.runtime.chat.strict_json import parse_json
from longdraft.runtime.options import SEEDS, GenerateOptions
from longdraft.runtime.requests.fields import (
    BODY_FIELDS,
    LINE_FIELDS,
    Field,
    with_fields,
    without_nulls,
)
from longdraft.runtime.text_files import copy_text, file_or_stdin

MAX_CHARACTERS = 1 << 30

ItemNumber = tuple[int, int]  # its line, and the number of its point in the sweep

_QUESTION = "prompt", "messages", "tools", "json_schema"
_KNOWN = {"id", "cache_prompt", "cache_salt", *_QUESTION, *LINE_FIELDS}
_MISSPELLABLE = _KNOWN - {"logprobs"}  # data sets have fields such as "logprob", which must only get a note


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


class SweepPoint(NamedTuple):
    """One value of each flag that is swept."""

    number: int = 0
    values: dict[str, Any] = {}  # by the flag's name. This is a result's `sweep`.
    fields: dict[str, Any] = {}  # the same, as request fields

    @property
    def can_share_tokens(self) -> bool:
        """Whether a reply may start as the same line's reply at another point does."""
        return bool(self.fields.keys() & {"reasoning_budget", "reasoning_budget_message", "max_tokens"})


class KeptColumns(NamedTuple):
    """The fields of a line that go into its result."""

    names: tuple[str, ...] = ()
    all_others: bool = False  # whether every field that has no effect does

    def of(self, item: "Item") -> dict[str, Any]:
        """A table's header is read in lower case, so a name matches in that form too."""
        others = [name for name in item.fields if self.all_others and not item.has_use_for(name)]
        sources = {name: name if name in item.fields else table.column_name(name) for name in (*self.names, *others)}
        return {name: item.fields[source] for name, source in sources.items() if source in item.fields}


@dataclass(frozen=True)
class Item:
    """What one result is made from: a line, at one point of the sweep."""

    line: int
    id: Any
    fields: dict[str, Any]
    fault: str = ""  # why the line is no item at all
    openai: OpenAiLine | None = None  # if the line is OpenAI's, and is answered in that format
    sweep: SweepPoint = SweepPoint()
    columns: dict[str, Any] = field(default_factory=dict)  # that its result keeps
    earlier: tuple[EarlierReply, ...] = ()  # the samples of a result that it extends

    @property
    def key(self) -> str:
        return key_of(self.id, self.sweep.values)

    @property
    def number(self) -> ItemNumber:
        """Unlike the key, it is also distinct for lines that cannot be read."""
        return self.line, self.sweep.number

    @property
    def uses_disk_cache(self) -> bool:
        """Other commands could find its prompt there, which a line with a salt does not want either."""
        return self.fields.get("cache_prompt", True) is True and not self.fields.get("cache_salt")

    def has_use_for(self, name: str) -> bool:
        return name in _KNOWN or name in self._settings

    @property
    def _settings(self) -> dict[str, Field]:
        return BODY_FIELDS if self.openai else LINE_FIELDS

    def question(self, shared: ChatInput) -> ChatInput:
        """`shared` holds the messages that go first, and the tools."""
        fields = self.fields
        if self.fault:
            raise BadInput(self.fault)
        kept = {*self.columns, *map(table.column_name, self.columns)}
        for name in sorted(name for name in fields.keys() - kept if not self.has_use_for(name)):
            if close := difflib.get_close_matches(name, _MISSPELLABLE, 1, 0.85):
                raise BadInput(f"The field {name!r:.60} is not known. Did you mean {close[0]!r}?")
            note_once(f"the field {name!r:.60} has no effect")
        if ("prompt" in fields) == ("messages" in fields) or not isinstance(fields.get("prompt", ""), str):
            raise BadInput('A line needs either a "prompt", which is text, or "messages".')
        if "prompt" in fields:
            if not fields["prompt"]:
                raise BadInput('The "prompt" is empty.')
            own = [{"role": "user", "content": fields["prompt"]}]
        else:
            own = read_messages(fields["messages"], '"messages"')
        if self.openai and self.openai.url == TEXT:
            return ChatInput(own, is_conversation=False)
        first = [] if own[0]["role"] == "system" else shared.messages
        tools = as_tools(fields["tools"], '"tools"') if "tools" in fields else shared.tools
        return ChatInput([*first, *own], tools, "messages" in fields or shared.is_conversation)

    def asked(self, shared: ChatInput) -> str:
        """A hash of what is asked. The ids of the prompt will not do, since a template may print the date."""
        own = {name: self.fields[name] for name in _QUESTION if name in self.fields}
        if self.openai:
            own["url"] = self.openai.url
        return digest([own, shared.messages, shared.tools.described if shared.tools else None])

    def options(self, defaults: GenerateOptions) -> GenerateOptions:
        """`defaults` has the flags' settings, and the seed of the whole batch. A swept flag also beats the line."""
        swept = dict(self.sweep.fields)
        own = {name: value for name, value in self.fields.items() if name != "seed" or "seed" not in swept}
        defaults = replace(defaults, seed=int(digest([swept.pop("seed", defaults.seed), self.id]), 16) % SEEDS)
        is_raw = defaults.raw or bool(self.openai and self.openai.url == TEXT)
        return with_fields(with_fields(replace(defaults, raw=is_raw), own, self._settings), swept)


class Items:
    """The input is copied to a temporary file and read from there, as often as needed. So no item stays in memory."""

    def __init__(self, path: Path, sweep: Sequence[SweepPoint] = (), kept: KeptColumns | None = None) -> None:
        self._sweep, self._kept = sweep or [SweepPoint()], kept or KeptColumns()
        source = file_or_stdin(path)
        self._origin = str(source or "standard input")
        self._text = tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n")  # noqa: SIM115
        self._has_openai_lines = False
        try:
            copy_text("batch", source, MAX_CHARACTERS, self._text)
            self._header = self._find_header(path)
            self._count = self._check_ids()
        except BaseException:
            self.close()
            raise

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        """One pass at a time."""
        for item in self._lines():
            columns = self._kept.of(item)
            yield from [item] if item.fault else (replace(item, sweep=each, columns=columns) for each in self._sweep)

    def _lines(self) -> Iterator[Item]:
        """Among OpenAI's lines, one that cannot be read at all is answered in that format too."""
        if self._header:
            for row in table.read_rows(self._text, self._header, self._origin):
                yield Item(row.line, row.fields.get("id"), row.fields, row.fault)
            return
        self._text.seek(0)
        for number, line in enumerate(self._text, 1):
            if line.strip():
                item = _item(number, line.removesuffix("\n"))
                yield replace(item, openai=OpenAiLine()) if item.fault and self._has_openai_lines else item

    def close(self) -> None:
        self._text.close()

    def _find_header(self, path: Path) -> table.Header | None:
        """Return None for JSON lines."""
        self._text.seek(0)
        start = next((line.lstrip()[0] for line in self._text if line.strip()), "")
        if start in ("{", ""):
            return None
        if header := table.find_header(self._text):
            return header
        if start == "[":
            raise BadInput(f"{self._origin} holds a JSON array. Write one object on each line, as `jq -c '.[]'` does.")
        if path.suffix.lower() in (".csv", ".tsv"):
            raise BadInput(f'{self._origin} has no "prompt" column. Name one so, in a row above the prompts.')
        return None

    def _check_ids(self) -> int:
        """Return the number of items."""
        count, missing = 0, set(self._kept.names)
        with closing(DiskMap()) as lines_by_key:
            for item in self._lines():
                count += 1 if item.fault else len(self._sweep)
                missing.difference_update(self._kept.of(item) if missing else ())
                self._has_openai_lines |= item.openai is not None
                if item.fault:
                    continue
                if first := lines_by_key.get(item.key):
                    lines = f"Lines {first} and {item.line} of {self._origin}"
                    raise BadInput(f"{lines} have the same id, {item.key:.80}. Change one.")
                lines_by_key[item.key] = item.line
        if not count:
            raise BadInput(
                f"{self._origin} is empty. Write one JSON object on each line, or rows under a prompt column."
            )
        if missing:
            raise BadInput(f"No line of {self._origin} has the column {min(missing)!r:.60}. Check its name.")
        return count


def _item(number: int, line: str) -> Item:
    try:
        fields = without_nulls(parse_json(line.removeprefix("\ufeff")))
    except ValueError as error:
        return Item(number, None, {}, f"The line is not valid JSON: {error}.")
    if is_openai_line(fields):
        return _openai_item(number, fields)
    if type(fields.get("id")) not in (str, int):
        return Item(number, None, {}, 'The line must be an object with an "id", which is text or a whole number.')
    return Item(number, fields["id"], fields)


def _openai_item(number: int, line: dict[str, Any]) -> Item:
    if type(line["custom_id"]) not in (str, int):
        return Item(number, None, {}, '"custom_id" must be text.', OpenAiLine())
    try:
        fields, openai = translated(line | {"body": without_nulls(line.get("body"))})
    except BadInput as error:
        return Item(number, line["custom_id"], {}, str(error), OpenAiLine())
    return Item(number, line["custom_id"], fields, openai=openai)

"""Reads the lines of a batch."""

import difflib
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cli.flags import SamplingFlags, StopFlags
from cli.messages import note_once
from cli.prompt import ChatInput, as_tools
from cli.request import SEEDS
from cli.text_files import read_text
from gguf_loader.errors import BadInput
from runtime.chat.messages import read_messages
from runtime.chat.strict_json import parse_json
from runtime.runs.results import key_of

MAX_CHARACTERS = 1 << 30

_NUMBER = "a number", (int, float)
_WHOLE = "a whole number", (int,)
_TEXTS = "text, or an array of texts", (str, list)
# A line's field: the flag that it replaces, and what it must be.
_SETTINGS: dict[str, tuple[str, tuple[str, tuple[type, ...]]]] = {
    **{name: (name, _NUMBER) for name in ("temperature", "top_p", "min_p", "dry_multiplier", "dry_base")},
    **{f"{name}_penalty": (f"{name}_penalty", _NUMBER) for name in ("repeat", "frequency", "presence")},
    **{name: (name, _WHOLE) for name in ("seed", "top_k", "repeat_last_n", "dry_allowed_length")},
    "temp": ("temperature", _NUMBER),
    "dry_penalty_last_n": ("dry_last_n", _WHOLE),
    "dry_sequence_breakers": ("dry_breakers", _TEXTS),
    "logit_bias": ("biases", ('an object such as {"42": -1.5}', (dict,))),
    **dict.fromkeys(("n_predict", "max_tokens"), ("predict", _WHOLE)),
    "reasoning_budget": ("budget", _WHOLE),
    "stop": ("stops", _TEXTS),
    "ignore_eos": ("ignore_eos", ("true or false", (bool,))),
}
_QUESTION = "prompt", "messages", "tools", "json_schema"
_KNOWN = {"id", *_QUESTION, *_SETTINGS}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Item:
    line: int
    id: Any
    fields: dict[str, Any]
    fault: str = ""  # why the line is no item at all

    @property
    def key(self) -> str:
        return key_of(self.id)

    def question(self, shared: ChatInput) -> ChatInput:
        """`shared` holds the messages that go first, and the tools."""
        fields = self.fields
        if self.fault:
            raise BadInput(self.fault)
        for name in sorted(fields.keys() - _KNOWN):
            if close := difflib.get_close_matches(name, _KNOWN, 1, 0.85):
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
        first = [] if own[0]["role"] == "system" else shared.messages
        tools = as_tools(fields["tools"], '"tools"') if "tools" in fields else shared.tools
        return ChatInput([*first, *own], tools, "messages" in fields or shared.has_messages)

    def asked(self, shared: ChatInput) -> str:
        """A hash of what is asked. The ids of the prompt will not do, since a template may print the date."""
        own = {name: self.fields[name] for name in _QUESTION if name in self.fields}
        return digest([own, shared.messages, shared.tools.described if shared.tools else None])

    def settings(self, stop: StopFlags, sampling: SamplingFlags, escapes: bool) -> tuple[StopFlags, SamplingFlags]:
        """`sampling` has the seed of the whole batch."""
        changes = dict(self._changes(escapes))
        if not -1 <= (seed := changes.get("seed", -1)) <= SEEDS:
            raise BadInput(f'"seed" must be from 0 to {SEEDS - 1}, but it is {seed}.')
        if seed in (-1, SEEDS):
            changes["seed"] = int(digest([sampling.seed, self.id]), 16) % SEEDS
        on_stop = {name: changes.pop(name) for name in vars(stop).keys() & changes.keys()}
        return replace(stop, **on_stop), replace(sampling, **changes)

    def _changes(self, escapes: bool) -> Iterator[tuple[str, Any]]:
        for name in (name for name in self.fields if name in _SETTINGS):
            (flag, (wanted, types)), value = _SETTINGS[name], self.fields[name]
            texts = [value] if isinstance(value, str) else value if isinstance(value, list) else []
            if type(value) not in types or not all(isinstance(text, str) for text in texts):
                raise BadInput(f'"{name}" must be {wanted}, but it is {json.dumps(value):.60}.')
            if isinstance(value, dict):
                value = [f"{token}{'' if str(bias).startswith('-') else '+'}{bias}" for token, bias in value.items()]
            elif isinstance(value, str | list):  # JSON has expanded its escapes already
                value = [text.replace("\\", "\\\\") if escapes else text for text in texts]
            yield flag, value or ["none"] if flag == "dry_breakers" else value


def read_items(path: Path) -> list[Item]:
    if (text := read_text("batch", path, MAX_CHARACTERS)).lstrip().startswith("["):
        raise BadInput(f"{path} holds a JSON array. Write one object on each line, as `jq -c '.[]'` does.")
    lines = enumerate(text.split("\n"), 1)
    items, seen = [_item(number, line) for number, line in lines if line.strip()], dict[str, int]()
    for item in items:
        if not item.fault and (first := seen.setdefault(item.key, item.line)) != item.line:
            raise BadInput(f"Lines {first} and {item.line} of {path} have the same id, {item.key:.80}. Change one.")
    if not items:
        raise BadInput(f"{path} is empty. Write one JSON object on each line.")
    return items


def _item(number: int, line: str) -> Item:
    try:
        fields = parse_json(line.removeprefix("\ufeff"))
    except ValueError as error:
        return Item(number, None, {}, f"The line is not valid JSON: {error}.")
    given = fields.items() if isinstance(fields, dict) else ()
    # Table libraries write null for an empty cell, and a point in every number of a column that has one.
    fields = {name: int(x) if isinstance(x, float) and x.is_integer() else x for name, x in given if x is not None}
    if type(fields.get("id")) not in (str, int):
        return Item(number, None, {}, 'The line must be an object with an "id", which is text or a whole number.')
    return Item(number, fields["id"], fields)

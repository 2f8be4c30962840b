"""Translates the settings in a JSON object, a batch line or a request's body, into `GenerateOptions`."""

import json
import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

from longdraft.cli.flags.groups import flag_of
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.options import SEEDS, GenerateOptions, Spell, date_of, dry_breakers_of, limit_of
from longdraft.runtime.sampling import SAMPLING_SETTINGS

MAX_SAMPLES = 128
MAX_TEXTS, MAX_TEXT_CHARACTERS = 256, 1024  # of stop strings, and of DRY's breakers


class Kind(NamedTuple):
    description: str
    types: tuple[type, ...]


NUMBER = Kind("a number", (int, float))
WHOLE = Kind("a whole number", (int,))
SWITCH = Kind("true or false", (bool,))
TEXTS = Kind("text, or an array of texts", (str, list))
BIASES = Kind('an object such as {"42": -1.5}', (dict,))

# A line's field: the setting that it gives, and what it must be.
FIELDS: dict[str, tuple[str, Kind]] = {
    **{name: (name, WHOLE if each.type is int else NUMBER) for name, each in SAMPLING_SETTINGS.items()},
    "temp": ("temperature", NUMBER),
    "dry_penalty_last_n": ("dry_last_n", WHOLE),
    "dry_sequence_breakers": ("dry_breakers", TEXTS),
    "seed": ("seed", WHOLE),
    "logit_bias": ("logit_bias", BIASES),
    "n_predict": ("max_tokens", WHOLE),
    "max_tokens": ("max_tokens", WHOLE),
    "reasoning_budget": ("reasoning_budget", WHOLE),
    "stop": ("stops", TEXTS),
    "ignore_eos": ("ignore_eos", SWITCH),
    "logprobs": ("logprobs", Kind("a whole number", (int, bool))),
    "template_date": ("date", Kind("text", (str,))),
    "n": ("samples", WHOLE),
}
del FIELDS["dry_last_n"]  # lines have llama.cpp's name for it


def _checked(fields: dict[str, Any], name: str) -> Any:
    value, kind = fields[name], FIELDS[name][1]
    if type(value) not in kind.types or (isinstance(value, list) and not all(isinstance(x, str) for x in value)):
        raise BadInput(f'"{name}" must be {kind.description}, but it is {json.dumps(value):.60}.')
    if kind is not TEXTS:
        return value
    texts = [value] if isinstance(value, str) else value
    if len(texts) > MAX_TEXTS or any(len(text) > MAX_TEXT_CHARACTERS for text in texts):
        raise BadInput(f'"{name}" can hold at most {MAX_TEXTS} texts of {MAX_TEXT_CHARACTERS:,} characters.')
    return texts


def _bias(token: str, bias: Any) -> tuple[int, float]:
    try:
        amount = float(str(bias))  # JSON has no infinity, so a ban is written as "-inf"
    except ValueError:
        amount = math.nan
    if math.isnan(amount) or not re.fullmatch(r"[0-9]{1,9}", token):
        raise BadInput(f'"logit_bias" must be {BIASES.description}, but it holds {json.dumps({token: bias}):.60}.')
    return int(token), amount


def json_options(fields: dict[str, Any], defaults: GenerateOptions) -> GenerateOptions:
    """`defaults` has the flags' settings, and the seed for a line that has none."""
    sampling, changes = dict(defaults.sampling), dict[str, Any]()
    for name in (name for name in fields if name in FIELDS):
        setting, value = FIELDS[name][0], _checked(fields, name)
        match setting:
            case "seed":
                if not -1 <= value <= SEEDS:
                    raise BadInput(f'"seed" must be from 0 to {SEEDS - 1}, but it is {value}.')
                changes[setting] = defaults.seed if value in (-1, SEEDS) else value
            case "logit_bias":
                changes[setting] = tuple(_bias(token, bias) for token, bias in value.items())
            case "dry_breakers":
                changes[setting] = dry_breakers_of(value)
            case "max_tokens" | "reasoning_budget":
                changes[setting] = limit_of(value)
            case "stops":
                changes[setting] = tuple(value)
            case "ignore_eos":
                changes[setting] = value
            case "logprobs":
                changes[setting] = None if value is False else 0 if value is True else value
            case "date":
                changes[setting] = date_of(value, f'"{name}"')
            case "samples":
                pass  # each sample is a request of its own
            case _:
                sampling[setting] = value
    return replace(defaults, sampling=sampling, schema=fields.get("json_schema", defaults.schema), **changes)


def without_nulls(given: Any) -> dict[str, Any]:
    """Table libraries write null for an empty cell, and a point in every number of a column that has one."""
    pairs = given.items() if isinstance(given, dict) else ()
    return {name: int(x) if isinstance(x, float) and x.is_integer() else x for name, x in pairs if x is not None}


def sample_count(fields: dict[str, Any]) -> int:
    count: int = _checked(fields, "n") if "n" in fields else 1
    if not 1 <= count <= MAX_SAMPLES:
        raise BadInput(f'"n" must be from 1 to {MAX_SAMPLES}, but it is {count}.')
    return count


def spelling_on(fields: dict[str, Any]) -> Spell:
    """A message names the line's own field, or else the flag that the setting came from."""
    own = {FIELDS[name][0]: f'"{name}"' for name in fields if name in FIELDS}
    return lambda setting: own.get(setting) or flag_of(setting)

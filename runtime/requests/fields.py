"""The settings of one request, by name. Flags, batch lines, HTTP bodies and Python keywords all become these fields.

`with_fields` lays them over defaults.
"""

import json
import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.options import SEEDS, GenerateOptions, Spell, date_of, dry_breakers_of, limit_of
from longdraft.runtime.requests.vote import check_pattern
from longdraft.runtime.sampling import SAMPLING_SETTINGS

MAX_SAMPLES = 128
MAX_TEXTS, MAX_TEXT_CHARACTERS = 256, 1024  # of stop strings, and of DRY's breakers
MAX_FORCED_CHARACTERS = 1 << 17  # of a text that ends or extends a thought
_REASONING_FORMATS = "auto", "none", "deepseek", "deepseek-legacy"


class Kind(NamedTuple):
    description: str
    types: tuple[type, ...]  # any type will do if there is none


NUMBER = Kind("a number", (int, float))
WHOLE = Kind("a whole number", (int,))
SWITCH = Kind("true or false", (bool,))
TEXT = Kind("text", (str,))
TEXTS = Kind("text, or an array of texts", (str, list))
BIASES = Kind('an object such as {"42": -1.5}', (dict, tuple))  # flags give pairs, since they may repeat a token
ANY = Kind("JSON", ())


class Field(NamedTuple):
    setting: str  # in `GenerateOptions` or in `Sampling`
    kind: Kind
    flag: str


def _sampling_field(name: str, flag: str = "") -> Field:
    kind = WHOLE if SAMPLING_SETTINGS[name].type is int else NUMBER
    return Field(name, kind, flag or f"--{name.replace('_', '-')}")


# Those of a batch line. A data set's other columns must have no effect.
LINE_FIELDS = {
    **{name: _sampling_field(name) for name in SAMPLING_SETTINGS if name != "dry_last_n"},
    **dict.fromkeys(("temp", "temperature"), _sampling_field("temperature", "--temp")),
    "dry_penalty_last_n": _sampling_field("dry_last_n", "--dry-penalty-last-n"),
    "dry_sequence_breakers": Field("dry_breakers", TEXTS, "--dry-sequence-breaker"),
    "seed": Field("seed", WHOLE, "-s"),
    "logit_bias": Field("logit_bias", BIASES, "--logit-bias"),
    **dict.fromkeys(("n_predict", "max_tokens"), Field("max_tokens", WHOLE, "-n")),
    "reasoning_budget": Field("reasoning_budget", WHOLE, "--reasoning-budget"),
    "reasoning_budget_message": Field("budget_message", TEXT, "--reasoning-budget-message"),
    "reasoning_min": Field("reasoning_min", WHOLE, "--reasoning-min"),
    "reasoning_extend": Field("reasoning_extend", TEXT, "--reasoning-extend"),
    "stop": Field("stops", TEXTS, "-r"),
    "ignore_eos": Field("ignore_eos", SWITCH, "--ignore-eos"),
    "logprobs": Field("logprobs", Kind("a whole number", (int, bool)), "--logprobs"),
    "template_date": Field("date", TEXT, "--template-date"),
    "json_schema": Field("schema", ANY, "-j"),
    "n": Field("samples", WHOLE, "--samples"),
}
BODY_FIELDS = LINE_FIELDS | {
    "min_tokens": Field("min_tokens", WHOLE, ""),
    "stop_token_ids": Field("stop_token_ids", Kind("an array of token ids", (list,)), ""),
    "grammar": Field("grammar", TEXT, "--grammar"),
    "tool_choice": Field("tool_choice", ANY, ""),
    "parallel_tool_calls": Field("parallel_calls", SWITCH, ""),
    "chat_template_kwargs": Field("template_variables", Kind("an object", (dict,)), "--chat-template-kwargs"),
    "enable_thinking": Field("enable_thinking", SWITCH, "-rea"),
    "reasoning_effort": Field("reasoning_effort", TEXT, "--reasoning-effort"),
    "reasoning_format": Field("reasoning_format", TEXT, "--reasoning-format"),
}
FIELDS = BODY_FIELDS | {
    "raw": Field("raw", SWITCH, "-no-cnv"),
    "stop_on_loop": Field("stop_on_loop", SWITCH, "--stop-on-loop"),
    "reasoning_preserve": Field("keeps_thoughts", SWITCH, "--reasoning-preserve"),
    "context_shift": Field("context_shift", SWITCH, "--context-shift"),
    "keep": Field("keep", WHOLE, "--keep"),
    "vote": Field("vote", TEXT, "--vote"),
}
_FLAGS = {field.setting: field.flag for field in FIELDS.values()}


def with_fields(options: GenerateOptions, fields: dict[str, Any], known: Collection[str] = FIELDS) -> GenerateOptions:
    """Lay the fields over the options. Those that are not `known` are left out."""
    given = {name: _checked(fields, name) for name in fields if name in known}
    sampling, changes = dict(options.sampling), dict[str, Any]()
    if given.get("grammar") or given.get("json_schema") is not None:  # either replaces both
        changes |= {"grammar": None, "schema": None}
    if "enable_thinking" in given.get("chat_template_kwargs", ()):
        changes["enable_thinking"] = None
    for name, value in given.items():
        setting = FIELDS[name].setting
        if setting in SAMPLING_SETTINGS:
            sampling[setting] = value
        elif setting == "tool_choice":
            changes["tool_choice"], changes["tool_name"] = _tool_choice(value)
        else:
            changes[setting] = _converted(name, value, options)
    return replace(options, sampling=sampling, **changes)


def _checked(fields: dict[str, Any], name: str) -> Any:
    value, kind = fields[name], FIELDS[name].kind
    if kind is TEXTS and isinstance(value, list) and not all(isinstance(each, str) for each in value):
        raise _wrong_type(name, kind, value)
    if kind.types and type(value) not in kind.types:
        raise _wrong_type(name, kind, value)
    if kind is not TEXTS:
        return value
    texts = [value] if isinstance(value, str) else value
    if len(texts) > MAX_TEXTS or any(len(text) > MAX_TEXT_CHARACTERS for text in texts):
        raise BadInput(f'"{name}" can hold at most {MAX_TEXTS} texts of {MAX_TEXT_CHARACTERS:,} characters.')
    return tuple(texts)


def _wrong_type(name: str, kind: Kind, value: Any) -> BadInput:
    return BadInput(f'"{name}" must be {kind.description}, but it is {json.dumps(value):.60}.')


def _converted(name: str, value: Any, before: GenerateOptions) -> Any:
    match setting := FIELDS[name].setting:
        case "seed" if not -1 <= value <= SEEDS:
            raise BadInput(f'"seed" must be from 0 to {SEEDS - 1}, but it is {value}.')
        case "seed" if value in (-1, SEEDS):
            return before.seed
        case "samples" if not 1 <= value <= MAX_SAMPLES:
            raise BadInput(f'"n" must be from 1 to {MAX_SAMPLES}, but it is {value}.')
        case "reasoning_format" if value not in _REASONING_FORMATS:
            raise BadInput(f'"reasoning_format" must be one of {", ".join(_REASONING_FORMATS)}.')
        case "reasoning_min" | "min_tokens" if value < 0:
            raise BadInput(f'"{name}" must be at least 0, but it is {value}.')
        case "stop_token_ids":
            if len(value) > MAX_TEXTS or not all(type(token) is int and token >= 0 for token in value):
                raise BadInput(f'"{name}" must be an array of at most {MAX_TEXTS} token ids.')
            return tuple(value)
        case "budget_message" | "reasoning_extend" if len(value) > MAX_FORCED_CHARACTERS:
            raise BadInput(f"{FIELDS[name].flag} is longer than the limit of {MAX_FORCED_CHARACTERS:,} characters.")
        case "vote":
            check_pattern(value)
        case "logit_bias" if isinstance(value, dict):
            return tuple(_bias(token, bias) for token, bias in value.items())
        case "dry_breakers":
            return dry_breakers_of(value)
        case "max_tokens" | "reasoning_budget":
            return limit_of(value)
        case "logprobs" if isinstance(value, bool):
            return 0 if value else None
        case "date":
            return date_of(value, f'"{name}"')
        case "template_variables":
            return {**before.template_variables, **value}
        case "grammar" | "reasoning_effort" if not value:
            return getattr(before, setting)
    return value


def _bias(token: str, bias: Any) -> tuple[int, float]:
    try:
        amount = float(str(bias))  # JSON has no infinity, so a ban is written as "-inf"
    except ValueError:
        amount = math.nan
    if math.isnan(amount) or not re.fullmatch(r"[0-9]{1,9}", token):
        raise BadInput(f'"logit_bias" must be {BIASES.description}, but it holds {json.dumps({token: bias}):.60}.')
    return int(token), amount


def _tool_choice(given: Any) -> tuple[str, str | None]:
    match given:
        case "auto" | "none" | "required":
            return given, None
        case {"function": {"name": str(name)}} | {"custom": {"name": str(name)}}:
            return "required", name
        case {"type": "function" | "custom", "name": str(name)}:
            return "required", name
    raise BadInput(
        f'"tool_choice" must be auto, none, required or a named function, but it is {json.dumps(given):.60}.'
    )


def without_nulls(given: Any) -> dict[str, Any]:
    """Table libraries write null for an empty cell, and a point in every number of a column that has one."""
    pairs = given.items() if isinstance(given, dict) else ()
    return {name: int(x) if isinstance(x, float) and x.is_integer() else x for name, x in pairs if x is not None}


def pop_typed(fields: dict[str, Any], name: str, kind: type, description: str) -> Any:
    """Remove a field, and return its value or None."""
    value = fields.pop(name, None)
    if value is not None and type(value) is not kind:
        raise _wrong_type(name, Kind(description, (kind,)), value)
    return value


def names_for_errors(fields: Collection[str] = ()) -> Spell:
    """A message names the request's own field, or else the flag that the setting came from."""
    return (_FLAGS | {FIELDS[name].setting: f'"{name}"' for name in fields if name in FIELDS}).__getitem__

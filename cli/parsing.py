"""Makes Typer read flags as llama.cpp does, and lets commands share groups of flags."""

import difflib
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import fields as fields_of
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand

from cli.flags import VARIABLES
from cli.messages import defused, note, reporting_errors
from cli.other_flags import AUTO, OFF, ON, OTHER_FLAGS, OTHER_VARIABLES, OtherFlag

# Flags that give one setting in two ways. The last one wins.
_SAME_SETTING = {
    "file": "prompt",
    "system_file": "system",
    "template_file": "template",
    "schema_file": "schema",
    "grammar_file": "grammar",
    "hf_repo": "model",
    "draft_repo": "draft_model",
    "jsonl": "json",
    "rope_freq_scale": "rope_scale",
}
_COMMA_LISTS = {"shards", "lora", "lora_scaled"}  # flags whose values are joined when they are repeated
_TWO_VALUES = {"--control-vector-layer-range"}
_OPPOSITES = {
    "SHOW_TIMINGS": "--no-show-timings",
    "KV_OFFLOAD": "-nkvo",
    "MMAP": "--no-mmap",
    "JINJA": "--no-jinja",
    "REASONING_PRESERVE": "--no-reasoning-preserve",
}
# Values of our own flags that llama.cpp has and longdraft lacks.
_REFUSED_VALUES = {
    "split_mode": (("row", "tensor"), "models are split by layer; use -sm layer"),
}


HELP_FLAGS = ["-h", "--help", "--usage"]


class Typed(frozenset[str]):
    """The names of the flags on the command line. A command that has a parameter of this type is given them."""

    context: Any

    def convert(self, name: str, value: str) -> Any:
        """Check a flag's value as the command line would."""
        command = self.context.command
        option, fresh = next(each for each in command.params if each.name == name), command.context_class(command)
        if option.is_flag and value.lower() not in (*ON, *OFF):
            raise typer.BadParameter(f"{option.opts[0]} must be on or off.")
        words = [option.opts[0], value]
        if option.is_flag:
            words = [option.opts[0]] if value.lower() in ON else []
        TyperCommand.parse_args(command, fresh, words)
        return fresh.params[name]


class _Given(NamedTuple):
    flag: str
    value: str | None
    shown: str  # the flag, or the variable that stood for it


class StrictCommand(TyperCommand):
    """A flag matches as a whole word. Left alone, Typer would read an unknown `-fa` as `-f a`."""

    others = {spelling: other for other in OTHER_FLAGS for spelling in other.spellings}
    splits_at_equals = False

    def _options(self) -> tuple[dict[str, Any], dict[str, bool]]:
        """Our options by their spellings, and whether each known spelling takes a value."""
        options = [
            x
            for x in self.get_params(self.context_class(self, help_option_names=HELP_FLAGS))
            if x.param_type_name == "option"
        ]
        ours: dict[str, Any] = {f: option for option in options for f in (*option.opts, *option.secondary_opts)}
        others = {f: other.takes_value for f, other in self.others.items()}
        return ours, others | {f: not option.is_flag for f, option in ours.items()}

    def names_in(self, args: list[str]) -> set[str]:
        """The names of our flags among the words, and the spellings of the others."""
        ours, takes_value = self._options()
        return {ours[x.flag].name if x.flag in ours else x.flag for x in _typed(args, takes_value, [], [])}

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours, takes_value = self._options()
        if self.splits_at_equals:
            args = [part for word in args for part in (word.split("=", 1) if word.startswith("--") else [word])]
        ctx.meta["typed"] = self.names_in(args)
        operands: list[str] = []
        problems: list[str] = []
        typed = list(_typed(args, takes_value, problems, operands))
        for word in operands[sum(x.param_type_name == "argument" for x in self.params) :]:
            problems.append(f"{word!r}: unexpected; a prompt goes after -p, in quotes, and a model after -m")

        def setting(given: _Given) -> object:
            option = ours.get(given.flag)
            return _SAME_SETTING.get(option.name, option.name) if option else self.others[given.flag]

        inherited = [given for given in _inherited(takes_value, problems) if setting(given) not in map(setting, typed)]
        kept: dict[object, _Given] = {}
        for given in (*inherited, *typed):
            repeats = given.flag in ours and ours[given.flag].multiple
            earlier = kept.get(key := object() if repeats else setting(given))
            if earlier and key in _COMMA_LISTS:
                given = given._replace(value=f"{earlier.value},{given.value}")
            elif earlier and given.value is not None:
                note(f"{given.shown} replaces the earlier {earlier.shown}")
            kept[key] = given
        for given in kept.values():
            problems += (
                _judge_ours(given, ours[given.flag].name)
                if given.flag in ours
                else _judge(given, self.others[given.flag])
            )
        if problems:
            ctx.fail(defused("\n  ".join(["These flags cannot be used:", *problems])))
        for name in OTHER_VARIABLES.keys() & os.environ.keys():
            note(f"{name} has no effect: {OTHER_VARIABLES[name]}")
        words = [word for given in kept.values() if given.flag in ours for word in given[:2] if word is not None]
        return super().parse_args(ctx, [*words, "--", *operands])


def _typed(args: list[str], takes_value: dict[str, bool], problems: list[str], operands: list[str]) -> Iterator[_Given]:
    words, after_unknown = list(args), False
    while words:
        word = words.pop(0)
        flag = word.replace("_", "-") if word.startswith("--") else word
        if flag not in takes_value:
            if word.startswith("-") and word.lstrip("-")[:1].isalpha():
                problems.append(f"{word}: unknown flag{_hint(flag, list(takes_value))}")
            elif not after_unknown:  # else it is that flag's value
                operands.append(word)
        elif flag in ("-fa", "--flash-attn", "-co", "--color") and (words or [""])[0].lower() not in (*ON, *OFF, *AUTO):
            yield _Given(flag, "on", word)  # older lines give these no value
        elif takes_value[flag] and not words:
            problems.append(f"{word} needs a value")
        else:
            yield _Given(flag, words.pop(0) if takes_value[flag] else None, word)
            if flag in _TWO_VALUES:
                del words[:1]
        after_unknown = flag not in takes_value and word.startswith("-")


def _hint(flag: str, known: list[str]) -> str:
    name, equals, _ = flag.partition("=")
    if equals and name in known:
        return "; write a space instead of ="
    return "".join(f"; did you mean {close}?" for close in difflib.get_close_matches(name, known, 1, 0.85))


def _inherited(takes_value: dict[str, bool], problems: list[str]) -> Iterator[_Given]:
    """The flags that environment variables stand for."""
    variables = VARIABLES | {other.spellings[0]: other.variable for other in OTHER_FLAGS if other.variable}
    for flag in [flag for flag in variables if flag in takes_value]:
        name, negated = f"LLAMA_ARG_{variables[flag]}", f"LLAMA_ARG_NO_{variables[flag]}"
        value = os.environ.get(name)
        if not takes_value[flag] and negated in os.environ:
            name, value = negated, "off"
        if value is None:
            continue
        if takes_value[flag] or value.lower() in ON:
            yield _Given(flag, value if takes_value[flag] else None, name)
        elif value.lower() not in OFF:
            problems.append(f"{name}: must be on or off, but it is {value!r}")
        elif variables[flag] in _OPPOSITES:
            yield _Given(_OPPOSITES[variables[flag]], None, name)


def _judge_ours(given: _Given, name: str) -> list[str]:
    values, reason = _REFUSED_VALUES.get(name, ((), ""))
    return [f"{given.shown} {given.value}: {reason}"] if given.value in values else []


def _judge(given: _Given, other: OtherFlag) -> list[str]:
    """Return the reason to refuse a flag, or note that it has no effect."""
    outcome = other.outcome_for(given.value or "")
    if outcome == "noted":
        note(f"{given.shown} has no effect: {other.reason}")
    return [f"{given.shown}: {other.reason}"] if outcome == "refused" else []


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Each parameter of `command` is a dataclass of flags. Show Typer their fields, and turn errors into exit codes."""
    groups = [parameter.annotation for parameter in inspect.signature(command).parameters.values()]

    def flat(click_context: typer.Context, **values: Any) -> None:
        typed = Typed(click_context.meta["typed"])
        typed.context = click_context
        with reporting_errors(values["verbose"]):
            command(*(typed if x is Typed else x(**{f.name: values[f.name] for f in fields_of(x)}) for x in groups))

    fields = [inspect.Parameter("click_context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)]
    fields += [each for group in groups if group is not Typed for each in inspect.signature(group).parameters.values()]
    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__annotations__ = {field.name: field.annotation for field in fields}
    flat.__signature__ = inspect.Signature(fields)  # type: ignore[attr-defined]
    flat.groups = [group for group in groups if group is not Typed]  # type: ignore[attr-defined]
    return flat

"""The flags that a command was given, each with its source. Typed flags and environment variables are read here."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from longdraft.cli.flags.fields import VARIABLES
from longdraft.cli.flags.other_flags import AUTO, OFF, ON, OTHER_FLAGS

Source = Literal["flag", "chat", "environment", "preset", "config"]  # each beats those after it

ALL_COLUMNS = "*"  # the value of --keep-columns, if it is given none

_TWO_VALUES = {"--control-vector-layer-range"}
_OPTIONAL_VALUES = {"-fa", "--flash-attn", "-co", "--color"}  # older llama.cpp lines give these no value
_OPPOSITES = {
    "SHOW_TIMINGS": "--no-show-timings",
    "KV_OFFLOAD": "-nkvo",
    "MMAP": "--no-mmap",
    "JINJA": "--no-jinja",
    "REASONING_PRESERVE": "--no-reasoning-preserve",
}


class Given(NamedTuple):
    flag: str
    value: str | None
    shown: str  # the flag, or the variable or key that stood for it
    source: Source = "flag"
    is_off: bool = False  # a switch that is turned off. It only hides the same switch in a later source.


@dataclass
class CommandLine:
    flags: list[Given] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def _looks_like_a_flag(word: str) -> bool:
    name = word.partition("=")[0]
    return name.startswith("-") and name.lstrip("-")[:1].isalpha() and len(name.split()) == 1


def read_command_line(args: list[str], takes_value: dict[str, bool]) -> CommandLine:
    """A flag matches as a whole word. Left alone, Typer would read an unknown `-fa` as `-f a`."""
    line, words, after_unknown = CommandLine(), list(args), False
    while words:
        word = words.pop(0)
        if word == "--":
            line.operands += words
            break
        shown, equals, value = word.partition("=") if word.startswith("-") else (word, "", "")
        flag = shown.replace("_", "-") if shown.startswith("--") else shown
        if flag not in takes_value:
            if _looks_like_a_flag(word):
                line.unknown.append(shown)
            elif not after_unknown:  # else it is that flag's value
                line.operands.append(word)
        elif not takes_value[flag]:
            if equals:
                line.problems.append(f"{shown} takes no value")
            line.flags.append(Given(flag, None, shown))
        elif equals:
            line.flags.append(Given(flag, value, shown))
        elif flag in _OPTIONAL_VALUES and (words or [""])[0].lower() not in (*ON, *OFF, *AUTO):
            line.flags.append(Given(flag, "on", shown))
        elif flag == "--keep-columns" and (not words or words[0].startswith("-") or os.path.isfile(words[0])):
            line.flags.append(Given(flag, ALL_COLUMNS, shown))
        elif not words:
            line.problems.append(f"{shown} needs a value")
        else:
            line.flags.append(Given(flag, words.pop(0), shown))
            if flag in _TWO_VALUES:
                del words[:1]
        after_unknown = flag not in takes_value and _looks_like_a_flag(word) and not equals
    return line


def from_environment(takes_value: dict[str, bool], problems: list[str]) -> Iterator[Given]:
    variables = VARIABLES | {other.spellings[0]: other.variable for other in OTHER_FLAGS if other.variable}
    for flag in [flag for flag in variables if flag in takes_value]:
        name, negated = f"LLAMA_ARG_{variables[flag]}", f"LLAMA_ARG_NO_{variables[flag]}"
        value = os.environ.get(name)
        if not takes_value[flag] and negated in os.environ:
            name, value = negated, "off"
        if value is None:
            continue
        if takes_value[flag] or value.lower() in ON:
            yield Given(flag, value if takes_value[flag] else None, name, "environment")
        elif value.lower() not in OFF:
            problems.append(f"{name}: must be on or off, but it is {value!r}")
        elif variables[flag] in _OPPOSITES:
            yield Given(_OPPOSITES[variables[flag]], None, name, "environment")
        else:
            yield Given(flag, None, name, "environment", is_off=True)

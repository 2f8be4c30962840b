"""Writes the flag reference from the commands: `python -m longdraft.cli.reference > docs/flags.md`."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from typing import Any

from longdraft.cli.app import command_group
from longdraft.cli.commands.serve.other_flags import SERVER_FLAGS
from longdraft.cli.flags.fields import VARIABLES
from longdraft.cli.flags.help_page import title_of
from longdraft.cli.flags.other_flags import OTHER_FLAGS, OtherFlag


def _code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def _table(title: str, remark: str, columns: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (columns, ("---",) * len(columns), *rows))
    return f"## {title}\n\n{remark}\n\n" + "\n".join(f"| {line} |" for line in lines)


def _variable(name: str | None) -> str:
    return f"`LLAMA_ARG_{name}`" if name else ""


def _row(option: Any) -> tuple[str, ...]:
    if option.param_type_name == "argument":
        return _code([option.metavar]), option.help, "", ""
    *names, last = option.opts + option.secondary_opts
    default = (
        "on" if option.default is True else "" if option.is_flag or option.default in (None, "") else option.default
    )
    spelled = _code([*names, last if option.is_flag else f"{last} {option.metavar}"])
    return spelled, option.help, str(default), _variable(VARIABLES.get(option.opts[0]))


def _sections() -> Iterator[str]:
    root: Any = command_group()
    yield "# Flags\n\nMade by `python -m longdraft.cli.reference > docs/flags.md`. A command's `-h` lists its own."
    summaries = ((_code([name]), command.help) for name, command in root.commands.items())
    yield _table("Commands", " ".join(root.help.split("\n\n")[1].split()), ("command", "job"), summaries)
    users: dict[Any, list[str]] = {}
    callback: Any
    for callback in (command.callback.__wrapped__ for command in command_group().commands.values()):
        for group in callback.groups:
            users.setdefault(group, []).append(callback.__name__)
    for group, commands in users.items():
        options = {option.name: option for option in root.commands[commands[0]].params}
        rows = (_row(options[field.name]) for field in fields(group))
        yield _table(title_of(group), f"For {_code(commands)}.", ("flag", "meaning", "default", "variable"), rows)
    remark = (
        "A command that lacks one of these notes that it has no effect, or [refuses it](config.md#llamacpps-flags)."
    )
    yield _other_flags("llama.cpp's other flags", remark, OTHER_FLAGS)
    yield _other_flags("The other flags of llama-server and vLLM", "For `serve`.", SERVER_FLAGS)


def _other_flags(title: str, remark: str, flags: list[OtherFlag]) -> str:
    others: dict[tuple[str, str], list[str]] = {}
    for other in flags:
        outcome = f"{other.outcome}, unless the value asks for what happens anyway" if other.harmless else other.outcome
        others.setdefault((outcome, other.reason), []).extend(other.spellings)
    listed = ((_code(spellings), *verdict) for verdict, spellings in others.items())
    return _table(title, remark, ("flags", "outcome", "reason"), listed)


def reference() -> str:
    return "\n\n".join(_sections()) + "\n"


if __name__ == "__main__":
    print(reference(), end="")

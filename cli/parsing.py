"""Makes Typer read flags as llama.cpp does, and lets commands share groups of flags."""

import dataclasses
import difflib
import inspect
from collections.abc import Callable
from typing import Any

from typer.core import TyperCommand

from cli.messages import note, reporting_errors

_SAME_SETTING = {"file": "prompt"}  # of -p and -f, the last one wins


class StrictCommand(TyperCommand):
    """A flag matches as a whole word. Left alone, Typer would read an unknown `-fa` as `-f a`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = {flag: option for option in self.get_params(ctx) for flag in (*option.opts, *option.secondary_opts)}
        kept: dict[object, list[str]] = {}
        unknown = []
        words = iter(args)
        for word in words:
            flag = word.replace("_", "-") if word.startswith("--") else word
            option: Any = known.get(flag)
            if option is None:
                unknown.append(word)
                continue
            given = [flag] if option.is_flag else [flag, next(words, None)]
            if given[-1] is None:
                ctx.fail(f"{flag} needs a value.")
            setting = object() if option.multiple else _SAME_SETTING.get(option.name, option.name)
            if setting in kept and not option.is_flag:
                note(f"{flag} replaces the earlier {kept[setting][0]}")
            kept[setting] = list(map(str, given))
        if unknown:
            ctx.fail(_explain(unknown, list(known)))
        return super().parse_args(ctx, [word for given in kept.values() for word in given])


def _explain(words: list[str], known: list[str]) -> str:
    flags = [word for word in words if word.lstrip("-")[:1].isalpha() and word.startswith("-")]
    if not flags:
        return f"Unexpected argument {words[0]!r}. A prompt goes after -p, in quotes, and a model after -m."

    def described(flag: str) -> str:
        name, equals, _ = flag.partition("=")
        if equals and name in known:
            return f"{flag} (write a space instead of =)"
        close = difflib.get_close_matches(name, known, 1, 0.85)
        return f"{flag} (did you mean {close[0]}?)" if close else flag

    return f"Unsupported flag{'s' * (len(flags) > 1)}: {', '.join(map(described, flags))}"


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Each parameter of `command` is a dataclass of flags. Show Typer their fields, and turn errors into exit codes."""
    groups = [parameter.annotation for parameter in inspect.signature(command).parameters.values()]

    def flat(**values: Any) -> None:
        with reporting_errors(values["verbose"]):
            command(
                *(group(**{field.name: values[field.name] for field in dataclasses.fields(group)}) for group in groups)
            )

    fields = [parameter for group in groups for parameter in inspect.signature(group).parameters.values()]
    flat.__name__, flat.__doc__ = command.__name__, command.__doc__
    flat.__annotations__ = {field.name: field.annotation for field in fields}
    flat.__signature__ = inspect.Signature(fields)  # type: ignore[attr-defined]
    return flat

"""Declares a flag as a field of a dataclass, and reads such fields back."""

from dataclasses import Field, fields
from typing import Any, get_args

import typer

# A flag's first spelling: its environment variable, without LLAMA_ARG_.
VARIABLES: dict[str, str] = {}


def flag(spellings: str, help: str, env: str | None = None, value: str = "N", **limits: Any) -> Any:
    if env:
        VARIABLES[spellings.split()[0].partition("/")[0]] = env
    return typer.Option(*spellings.split(), help=help, metavar=value, **limits)


def spellings(field: Field[Any]) -> list[str]:
    option = get_args(field.type)[1]
    return [option.default, *option.param_decls]


def _spelling_of(field: Field[Any], value: Any) -> str:
    """A switch may have one spelling for on and another for off."""
    on, _, off = spellings(field)[0].partition("/")
    return off if off and not value else on


def changed_flags(*groups: Any) -> dict[str, Any]:
    """The values that are not the defaults, by their spelling. A switch that is given has the value True."""
    values = ((field, getattr(group, field.name)) for group in groups for field in fields(group))
    return {
        _spelling_of(field, value): True if isinstance(value, bool) else value
        for field, value in values
        if value not in (field.default, [])
    }

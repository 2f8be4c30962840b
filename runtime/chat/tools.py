"""The tools that a model is offered, and whether a call fits one of them."""

import contextlib
from typing import Any, NamedTuple

import jsonschema
from referencing import Registry
from referencing.exceptions import Unresolvable

from gguf_loader.errors import BadInput
from runtime.chat.strict_json import parse_json

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen's templates write such values


class Fault(NamedTuple):
    kind: str
    message: str


class Tools:
    def __init__(self, described: Any, origin: str) -> None:
        """`described` is OpenAI's array. A function may also stand without its wrapper."""
        if not isinstance(described, list):
            raise BadInput(f"{origin} must hold a JSON array of tools.")
        self.described: list[dict[str, Any]] = []
        self._validators: dict[str, Any] = {}
        for number, tool in enumerate(described, 1):
            function = tool.get("function", tool) if isinstance(tool, dict) else None
            if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
                raise BadInput(f'{origin}: tool {number} needs a "function" with a "name".')
            if name in self._validators:
                raise BadInput(f"{origin}: two tools are named {name!r:.60}.")
            self._validators[name] = _validator(function.get("parameters") or {}, f"{origin}: {name:.60}")
            bare = {key: value for key, value in function.items() if key != "type"}
            self.described.append(tool if "function" in tool else {"type": "function", "function": bare})

    def typed(self, name: str, key: str, text: str) -> Any:
        """The value of an argument that was written with no quotes: JSON where the schema allows, or else the text."""
        with contextlib.suppress(ValueError, Unresolvable, RecursionError):
            value, validator = parse_json(_PYTHON_WORDS.get(text.strip(), text)), self._validators.get(name)
            faults = [_faults_of(validator, key, each) for each in (value, text)] if validator else [0, 0]
            if not isinstance(value, str) and faults[0] <= faults[1]:
                return value
        return text

    def fault(self, name: str, arguments: dict[str, Any]) -> Fault | None:
        if name not in self._validators:
            return Fault("unknown_name", f"no tool is named {name!r:.60}")
        try:
            error = jsonschema.exceptions.best_match(self._validators[name].iter_errors(arguments))
        except (Unresolvable, RecursionError) as cause:
            return Fault("schema", f"the tool's schema cannot be followed: {cause!s:.200}")
        return error and Fault("schema", f"{error.json_path}: {error.message:.200}")


def _faults_of(validator: Any, key: str, value: Any) -> int:
    """A wrong type counts for more than a wrong value."""
    errors = [error for error in validator.iter_errors({key: value}) if list(error.path)[:1] == [key]]
    return max((1 + (error.validator == "type" and len(error.path) == 1) for error in errors), default=0)


def _validator(schema: Any, origin: str) -> Any:
    if not isinstance(schema, dict):
        raise BadInput(f'{origin} needs an object under "parameters".')
    kind: Any = jsonschema.Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        kind = jsonschema.validators.validator_for(schema, kind)
    try:
        kind.check_schema(schema, format_checker=kind.FORMAT_CHECKER)
    except jsonschema.SchemaError as error:
        raise BadInput(
            f"{origin} has a schema that is not valid, at {error.json_path}: {error.message:.200}"
        ) from error
    return kind(schema, registry=Registry())  # an empty registry, so that no reference is ever fetched

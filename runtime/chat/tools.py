"""The tools that a model is offered, and whether a call fits one of them."""

from functools import cached_property
from typing import Any, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat import schemas
from longdraft.runtime.chat.sandbox import SECONDS, SandboxError, sandbox
from longdraft.runtime.chat.schemas import Schema

MAX_TOOLS = 1024


def seconds_for(tool_count: int) -> int:
    """The processor time that the sandbox may spend on so many tools' schemas."""
    return SECONDS + tool_count // 10


def custom_as_function(tool: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's custom tool takes one text. Its grammar is shown to the model, and is not enforced."""
    description = tool.get("description") or ""
    match tool.get("format"):
        case {"grammar": {"syntax": syntax, "definition": definition}} | {"syntax": syntax, "definition": definition}:
            description = f"{description}\n\nThe input must follow this {syntax} grammar:\n{definition}"
    parameters = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    return {"name": tool.get("name"), "description": description, "parameters": parameters}


class Fault(NamedTuple):
    kind: str
    message: str


class Tools:
    def __init__(self, described: Any, origin: str) -> None:
        """`described` is OpenAI's array. A function may also stand without its wrapper, as MCP gives it."""
        if not isinstance(described, list):
            raise BadInput(f"{origin} must hold a JSON array of tools.")
        if len(described) > MAX_TOOLS:
            raise BadInput(f"{origin} has more than {MAX_TOOLS:,} tools, which is the limit.")
        self.described: list[dict[str, Any]] = []  # for the chat template
        self.schemas: dict[str, Schema] = {}
        self.strict = set[str]()  # the tools whose arguments are enforced while they are generated
        for number, tool in enumerate(described, 1):
            match tool:
                case {"type": "custom", "custom": dict(custom)}:
                    tool = custom_as_function(custom)
            function = tool.get("function", tool) if isinstance(tool, dict) else None
            if not isinstance(function, dict) or not isinstance(name := function.get("name"), str) or not name:
                raise BadInput(f'{origin}: tool {number} needs a "function" with a "name".')
            if name in self.schemas:
                raise BadInput(f"{origin}: two tools are named {name!r:.60}.")
            self._add(name, function, f"{origin}: the schema of {name:.60}")
            self.described.append(tool if "function" in tool else {"type": "function", "function": _bare(function)})

    def __contains__(self, name: str | None) -> bool:
        return name in self.schemas

    @cached_property
    def keys(self) -> frozenset[str]:
        """The names of all the tools' arguments."""
        return frozenset(key for schema in self.schemas.values() for key in schemas.properties_of(schema))

    def types_of(self, name: str, key: str) -> frozenset[str]:
        schema = self.schemas.get(name, {})
        argument = schemas.properties_of(schema).get(key, schema.get("additionalProperties"))
        return schemas.allowed_types(argument, schema)

    def remarks(self) -> list[str]:
        """Real servers send schemas that are not valid. The model can still use those."""
        try:
            errors = sandbox.call("schema_errors", list(self.schemas.values()), seconds=seconds_for(len(self.schemas)))
        except SandboxError as error:
            return [f"the tools' schemas could not be checked: {error}"]
        return [
            f"calls of {name:.60} are not checked, since its schema is not valid, {error}"
            for name, error in zip(self.schemas, errors, strict=True)
            if error
        ]

    def fault(self, name: str, arguments: dict[str, Any]) -> Fault | None:
        if name not in self.schemas:
            return Fault("unknown_name", f"no tool is named {name!r:.60}")
        rule = schemas.broken_rule(self.schemas[name], arguments) if self.schemas[name] else None
        return Fault("schema", rule) if rule else None

    def _add(self, name: str, function: dict[str, Any], origin: str) -> None:
        schema = _bare(function).get("parameters") or {}
        if not isinstance(schema, dict):
            raise BadInput(f"{origin} must be an object.")
        schemas.check_limits(schema, origin)
        self.schemas[name] = schema
        if function.get("strict") is True:
            self.strict.add(name)


def _bare(function: dict[str, Any]) -> dict[str, Any]:
    renamed = {"inputSchema": "parameters", "input_schema": "parameters"}
    return {renamed.get(key, key): value for key, value in function.items() if key != "type"}

"""Looks into JSON schemas: their limits, the types that they allow, and the part that a grammar can enforce."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any
from urllib.parse import unquote

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.sandbox import SandboxError, sandbox
from longdraft.runtime.chat.strict_json import parse_json

Schema = dict[str, Any]

MAX_CHARACTERS = 256 << 10
MAX_REFERENCES = 1000
MAX_GROUP_DEPTH = 50  # in a pattern
MAX_REPEATS = 1_000_000  # in a pattern's {n}
ALL_TYPES = frozenset(("string", "integer", "number", "boolean", "null", "array", "object"))

# The keywords that hold schemas: one or a list of them, or a map.
_HOLDERS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_MAPS = {"properties", "patternProperties", "$defs", "definitions"}
_UNENFORCED = {"uniqueItems", "contains", "minContains", "maxContains", "not", "if", "then", "else", "propertyNames"}
_UNENFORCED |= {"dependencies", "dependentRequired", "dependentSchemas", "minProperties", "maxProperties"}
_UNENFORCED |= {"unevaluatedItems", "unevaluatedProperties"}
_ENFORCED_FORMATS = "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"
_NOT_REGULAR = re.compile(r"\(\?<?[=!]|(?<!\\)\\[1-9kbB]")  # lookarounds, back-references and word boundaries
_MOST_BRANCHES = 200
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_SMALLEST_BOUND, _LARGEST_BOUND = 1e-30, 1e17  # in size. llguidance can fail to make a grammar for others.


def _mapped(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """A copy in which each subschema has been changed, the innermost first."""
    if isinstance(schema, list):
        return [_mapped(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _HOLDERS:
            copy[keyword] = _mapped(value, change)
        elif keyword in _MAPS and isinstance(value, dict):
            copy[keyword] = {name: _mapped(each, change) for name, each in value.items()}
    return change(copy)


def _subschemas(schema: Schema) -> list[Schema]:
    found: list[Schema] = []

    def collect(each: Schema) -> Schema:
        found.append(each)
        return each

    _mapped(schema, collect)
    return found


def check_limits(schema: Schema, origin: str) -> None:
    if len(json.dumps(schema, ensure_ascii=False)) > MAX_CHARACTERS:
        raise BadInput(f"{origin} is longer than the limit of {MAX_CHARACTERS:,} characters.")
    subschemas = _subschemas(schema)
    if sum("$ref" in each for each in subschemas) > MAX_REFERENCES:
        raise BadInput(f"{origin} has more than {MAX_REFERENCES:,} $ref keywords, which is the limit.")
    for pattern in (each["pattern"] for each in subschemas if isinstance(each.get("pattern"), str)):
        depths = accumulate({"(": 1, ")": -1}.get(token, 0) for token in re.findall(r"\\.|[()]", pattern))
        if max(depths, default=0) > MAX_GROUP_DEPTH:
            raise BadInput(f"{origin} has a pattern whose groups are nested more than {MAX_GROUP_DEPTH} deep.")
        if any(float(count) > MAX_REPEATS for count in re.findall(r"[{,]([0-9]+)(?=[,}])", pattern)):
            raise BadInput(f"{origin} has a pattern that repeats more than {MAX_REPEATS:,} times, which is the limit.")


def type_of(value: Any) -> str:
    names = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
    if isinstance(value, float) and value.is_integer():
        return "integer"
    return names.get(type(value), "null")


def _referred(reference: Any, root: Schema) -> Any:
    """An empty schema stands for one that is not in this document."""
    found: Any = root if isinstance(reference, str) and reference.startswith("#") else {}
    for step in str(reference).split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(index): each for index, each in enumerate(found)}
        found = found.get(key, {}) if isinstance(found, dict) else {}
    return found


def branches(schema: Any, root: Schema) -> Iterator[Schema]:
    """The alternatives that a schema offers, with its references followed. Each may allow more than the original."""
    waiting = [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            return
        each = waiting.pop()
        own = dict(each) if isinstance(each, dict) else {}
        if "$ref" in own:
            inner = [_referred(own.pop("$ref"), root)]
        elif isinstance(own.get("allOf"), list) and len(own["allOf"]) == 1:
            inner = own.pop("allOf")
        else:
            inner = own.pop("anyOf", None) or own.pop("oneOf", None)
        if inner and isinstance(inner, list):
            waiting += [own | other for other in reversed(inner) if isinstance(other, dict)]
        else:
            yield own
    if waiting:
        yield {}


def listed_values(branch: Schema) -> list[Any] | None:
    if "const" in branch:
        return [branch["const"]]
    return branch["enum"] if isinstance(branch.get("enum"), list) else None


def branch_types(branch: Schema) -> frozenset[str]:
    if (values := listed_values(branch)) is not None:
        return frozenset(map(type_of, values))
    named = branch.get("type")
    types = {str(name).lower() for name in (named if isinstance(named, list) else [named])}
    if not types <= ALL_TYPES:
        return ALL_TYPES
    if "number" in types:
        types.add("integer")
    if branch.get("nullable") is True:  # OpenAPI's spelling
        types.add("null")
    return frozenset(types)


def allowed_types(schema: Any, root: Schema) -> frozenset[str]:
    return frozenset[str]().union(*map(branch_types, branches(schema, root)))


def properties_of(root: Schema) -> Schema:
    """Of all its branches."""
    maps = [branch.get("properties") for branch in branches(root, root)]
    return {name: each for found in maps if isinstance(found, dict) for name, each in found.items()}


def part_of(root: Schema, part: Any) -> Any:
    """A subschema as a document of its own, in which its references still hold."""

    def moved(each: Schema) -> Schema:
        reference = each.get("$ref")
        is_local = isinstance(reference, str) and reference.startswith("#")
        return each | {"$ref": f"#/$defs/root{each['$ref'][1:]}"} if is_local else each

    if not isinstance(part, dict) or not any("$ref" in each for each in _subschemas(part)):
        return part
    whole = {keyword: value for keyword, value in root.items() if keyword not in ("$id", "$schema")}
    return _mapped(part, moved) | {"$defs": {"root": _mapped(whole, moved)}}


def enforceable(schema: Schema) -> tuple[Schema, list[str]]:
    """The part of a schema that a grammar can enforce, and the names of the rules that are left out.

    As in llama.cpp, an object that lists its properties gets no others unless it allows them. A grammar could not keep
    such keys from repeating.
    """
    left_out: list[str] = []
    has_merged_objects = any(map(_merges_objects, _subschemas(schema)))

    def relaxed(each: Schema) -> Schema:
        dropped = {keyword: keyword for keyword in each.keys() & _UNENFORCED}
        if "format" in each and each["format"] not in _ENFORCED_FORMATS:
            dropped["format"] = f"format {each['format']!s:.40}"
        if isinstance(each.get("pattern"), str) and _NOT_REGULAR.search(each["pattern"]):
            dropped["pattern"] = "a pattern that looks ahead or back"
        for keyword in each.keys() & _BOUNDS:
            if (
                type(bound := each[keyword]) in (int, float)
                and bound
                and not _SMALLEST_BOUND <= abs(bound) <= _LARGEST_BOUND
            ):
                dropped[keyword] = "a very large or very small bound of a number"
        left_out.extend(name for keyword, name in dropped.items() if each[keyword] is not False)
        kept = {keyword: value for keyword, value in each.items() if keyword not in dropped}
        if "oneOf" in kept and "anyOf" not in kept:
            kept["anyOf"] = kept.pop("oneOf")
            left_out.append("that only one branch of oneOf matches")
        if not has_merged_objects and _lists_its_properties(kept):
            kept.setdefault("additionalProperties", False)
        return kept

    return _mapped(schema, relaxed), sorted(set(left_out))


def _merges_objects(schema: Schema) -> bool:
    """Closing one of the merged objects would forbid the properties of the others."""
    parts = schema["allOf"] if isinstance(schema.get("allOf"), list) else []
    return len(parts) > 1 or ("properties" in schema and bool(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}))


def _lists_its_properties(schema: Schema) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    if not properties or not isinstance(properties, dict) or not isinstance(required, list):
        return False
    return "patternProperties" not in schema and all(isinstance(key, str) and key in properties for key in required)


def broken_rule(schema: Schema, value: Any) -> str | None:
    try:
        rule: str | None = sandbox.call("broken_rule", schema, value)
    except SandboxError as error:
        return f"the schema cannot be followed: {error!s:.200}"
    return rule


def answer_fault(schema: Schema, answer: str) -> str | None:
    """A note on a finished answer that breaks a rule which its grammar could not enforce."""
    try:
        rule = broken_rule(schema, parse_json(answer))
    except ValueError as error:
        rule = str(error)
    return f"the answer breaks its JSON schema: {rule}" if rule else None

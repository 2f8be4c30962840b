"""Writes the grammar of tool calls in a family's own syntax, as llguidance's Lark."""

import json
import re
from typing import Any

from longdraft.gguf_loader.reply_formats import CallFormat, JsonArguments, JsonCall, KeywordArguments, TaggedArguments
from longdraft.runtime.chat import schemas
from longdraft.runtime.chat.lark import ANY, Lark, either, literal, markup, without
from longdraft.runtime.chat.schemas import Schema

_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_PLAIN_PATTERN = re.compile(r"(\^?)((?:\\.|\[(?:\\.|[^\]\\])*\]|[^\\^$\[])*)(\$?)")  # anchored only at its ends


class CallGrammar:
    def __init__(self, lark: Lark, form: CallFormat, tools: dict[str, Schema | None]) -> None:
        """A tool with no schema takes any arguments."""
        self._lark = lark
        self._form = form
        self._before_name = form.call_opening + ('{"name": "' if isinstance(form.arguments, JsonCall) else "")
        head = form.opening + form.after_opening + self._before_name
        self.trigger = form.opening or head  # the text with which a block begins
        self._after_trigger = markup(head.removeprefix(self.trigger))
        self._call = lark.rule(either([self._named_call(name, schema) for name, schema in tools.items()]))

    def after_trigger(self, parallel: bool) -> str:
        """The rest of the first block, and any later ones."""
        form, first = self._form, f"{self._after_trigger} {self._call}"
        if not parallel or not form.opening:
            return f"{first} {markup(form.closing)}"
        if form.separator is not None:
            return f"{first} ({markup(form.separator + self._before_name)} {self._call})* {markup(form.closing)}"
        block = self._lark.rule(f"{first} {markup(form.closing)}")
        return f'{block} ("\\n"? {literal(self.trigger)} {block})*'

    def _named_call(self, name: str, schema: Schema | None) -> str:
        form, syntax = self._form, self._form.arguments
        if isinstance(syntax, JsonCall):
            header = literal(f'{json.dumps(name, ensure_ascii=False)[1:]}, "{syntax.key}": ')
            return f'{header} {self._json_object(schema)} "}}" {markup(form.call_closing)}'
        if isinstance(syntax, JsonArguments):
            arguments = self._json_object(schema)
        else:
            arguments = self._arguments(syntax, schema)
        return f"{literal(name)} {markup(form.name_closing)} {arguments} {markup(form.call_closing)}"

    def _json_object(self, schema: Schema | None) -> str:
        if schema is not None and schema.keys() <= {"type", "properties", "required"} and not schema.get("properties"):
            schema = {"additionalProperties": bool(schema.get("required"))} | schema
        return self._lark.json((schema or {}) | {"type": "object"})

    def _arguments(self, syntax: TaggedArguments | KeywordArguments, schema: Schema | None) -> str:
        """In the schema's order, so that none can come twice."""
        comma = "/, ?/" if isinstance(syntax, KeywordArguments) else ""
        if schema is None or (not schemas.properties_of(schema) and schema.get("additionalProperties")):
            argument = self._lark.rule(self._argument(syntax, _KEY, {}, {}))
            return f"({argument} ({comma} {argument})*)?"
        listed = next(schemas.branches(schema, schema), {})
        required = listed["required"] if isinstance(listed.get("required"), list) else []
        properties = listed["properties"] if isinstance(listed.get("properties"), dict) else {}
        as_first = as_later = ""  # the arguments from here on, if none has come before, and if one has
        for key, each in reversed(properties.items()):
            argument = self._lark.rule(self._argument(syntax, literal(key), each, schema))
            if key in required:
                as_first = self._lark.rule(f"{argument} {as_later}")
                as_later = self._lark.rule(f"{comma} {argument} {as_later}")
            else:
                own = f"{argument} {as_later}"
                as_first = self._lark.rule(f"{own} | {as_first}" if as_first else f"({own})?")
                as_later = self._lark.rule(f"({comma} {argument})? {as_later}")
        return as_first

    def _argument(self, syntax: TaggedArguments | KeywordArguments, key: str, schema: Any, root: Schema) -> str:
        branches = list(schemas.branches(schema, root))
        types = schemas.allowed_types(schema, root)
        values = []
        if isinstance(syntax, KeywordArguments):
            if syntax.raw_quote and "string" in types:
                values.append(f"{literal(syntax.raw_quote)} {self._text(_texts(branches), syntax.raw_quote)}")
            if not syntax.raw_quote or types != {"string"}:
                values.append(self._lark.json(schemas.part_of(root, schema)))
            return f"{key} {literal(syntax.assignment)} {either(values)}"
        if "string" in types:
            texts = _texts(branches) + ([] if syntax.json_opening else _words(branches))
            text = self._text(texts, syntax.value_closing, syntax.key_opening.strip())
            values.append(f"{_opening(syntax.text_opening)} {text}")
        if "string" not in types or (syntax.json_opening and types != {"string"}):
            opening = _opening(syntax.json_opening or syntax.text_opening)
            values.append(f"{opening} {self._lark.json(schemas.part_of(root, schema))} {markup(syntax.value_closing)}")
        return f"{markup(syntax.key_opening)} {key} {either(values)}"

    def _text(self, terminals: list[str], closing: str, *forbidden: str) -> str:
        return self._lark.lexeme(f"({either(terminals)} & {without(closing.strip(), *forbidden)}) {literal(closing)}")


def _opening(text: str) -> str:
    """A newline at its end is required. Otherwise a reader could not tell it from one that starts the value."""
    return f'{markup(text[:-1])} "\\n"' if text.endswith("\n") else markup(text)


def _texts(branches: list[Schema]) -> list[str]:
    """Terminals for the strings that the branches allow, written with no quotes or escapes."""
    terminals = []
    for branch in branches:
        if (values := schemas.listed_values(branch)) is not None:
            terminals += [literal(value) for value in values if isinstance(value, str)]
        elif "string" in schemas.branch_types(branch):
            terminals.append(f"({_length(branch)} & {_pattern(branch)})")
    return terminals


def _words(branches: list[Schema]) -> list[str]:
    """Terminals for the simple values that the branches allow beside strings."""
    spelled = {"null": '"null"', "boolean": "/true|false/", "integer": "/-?(0|[1-9][0-9]{0,17})/"}
    terminals = []
    for branch in branches:
        if (values := schemas.listed_values(branch)) is not None:
            terminals += [literal(json.dumps(value)) for value in values if not isinstance(value, str)]
        else:
            terminals += [spelled[name] for name in sorted(schemas.branch_types(branch) & spelled.keys())]
    return terminals


def _length(branch: Schema) -> str:
    shortest, longest = (branch[key] if type(branch.get(key)) is int else None for key in ("minLength", "maxLength"))
    if not shortest and longest is None:
        return ANY
    return f"/(?s:.{{{shortest or 0},{'' if longest is None else longest}}})/"


def _pattern(branch: Schema) -> str:
    """A schema's pattern may match anywhere, unless it is anchored."""
    pattern = branch.get("pattern")
    match = _PLAIN_PATTERN.fullmatch(pattern) if isinstance(pattern, str) else None
    if not match or not match[2]:
        return ANY
    body = re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), match[2])
    return f"({'' if match[1] else ANY} /{body}/ {'' if match[3] else ANY})"

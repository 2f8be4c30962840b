"""Puts together a grammar in llguidance's Lark. Tags are text in it, whether or not the model has tokens for them."""

import json
from typing import Any

ANY = "/(?s:.*)/"

# Without a limit on white space, a model that would rather not go on can write it for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t]|\n[ \t]{0,40}", "coerce_one_of": True, "lenient": True}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def markup(text: str) -> str:
    """Models of one family differ in their newlines, so each is optional."""
    return ' "\\n"? '.join(literal(line) if line else "" for line in text.split("\n"))


def either(alternatives: list[str]) -> str:
    return f"({' | '.join(alternatives)})"


def without(*tags: str) -> str:
    """A terminal for any text that holds none of the tags."""
    return f"({ANY} & ~({ANY} {either(list(map(literal, tags)))} {ANY}))" if tags else ANY


class Lark:
    """Each method adds a rule and returns its name."""

    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}
        self._terminals: dict[str, str] = {}

    def rule(self, body: str, attributes: str = "") -> str:
        return self._names.setdefault((attributes, body), f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._terminals.setdefault(body, f"T{len(self._terminals)}")

    def lexeme(self, body: str) -> str:
        """A terminal that ends as soon as it can."""
        return self.rule(self.terminal(body), "[lazy]")

    def json(self, schema: Any) -> str:
        described = {"x-guidance": _JSON_OPTIONS} | (schema if isinstance(schema, dict) else {})
        return self.rule(f"%json {json.dumps(described)}")

    def text(self, start: str) -> str:
        lines = ['%llguidance {"no_forcing": true}', f"start: {start}"]
        lines += [f"{name}{attributes}: {body}" for (attributes, body), name in self._names.items()]
        lines += [f"{name}: {body}" for body, name in self._terminals.items()]
        return "\n".join(lines) + "\n"

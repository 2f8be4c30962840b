"""The process that runs what a user or a model file has written: chat templates, JSON schemas and grammars.

Each line of stdin is a job, and each line of stdout its result, in JSON. Jinja's sandbox keeps a template from reaching
the system. Only a process of its own can be stopped when a job never ends, and can crash without harm.
"""

import contextlib
import functools
import json
import math
import re
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. It changes nothing in a prompt."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@functools.cache
def _environment() -> jinja2.Environment:
    """Jinja as transformers sets it up, since that is what templates are written for.

    Unlike there, a template may change a list, as Kimi K2's does. Each job has its own copy of the variables.
    """
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals["raise_exception"] = _refuse
    return environment


@functools.lru_cache(8)
def _compiled(source: str) -> jinja2.Template:
    return _environment().from_string(source)


def render(source: str, variables: dict[str, Any], most_characters: int, date: str | None = None) -> str:
    """The template takes `date`, which is in ISO 8601, for the present time."""
    now = datetime.fromisoformat(date) if date else datetime.now()
    variables = {"strftime_now": lambda form: now.strftime(form)} | variables
    pieces, written = [], 0
    for piece in _compiled(source).generate(variables):
        pieces.append(piece)
        written += len(piece)
        if written > most_characters:
            _refuse(f"it wrote more than {most_characters:,} characters")
    text = "".join(pieces)
    text.encode()  # a template can write half of a surrogate pair
    return text


def check_grammar(lark: str) -> None:
    import llguidance

    is_error, messages = llguidance.LLMatcher.validate_grammar_with_warnings(lark)
    if is_error:
        causes = [line.strip() for line in messages[0].splitlines() if not re.match(r"\s*(\d+ )?\||\s*\^*$", line)]
        raise ValueError(re.sub(r"^at \d+\(\d+\): ", "", " ".join(causes[:4])))


def convert_gbnf(gbnf: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    return gbnf_to_lark(gbnf)


@functools.lru_cache(1024)
def _validator(schema_text: str) -> Any:
    import jsonschema
    from referencing import Registry

    def pattern(validator: Any, expression: str, value: Any, _: Any) -> Iterator[jsonschema.ValidationError]:
        with contextlib.suppress(re.error):  # JavaScript has syntax that Python lacks, such as \p{L}
            if isinstance(value, str) and not re.search(expression, value):
                yield jsonschema.ValidationError(f"{value!r} does not match {expression!r}")

    schema = json.loads(schema_text)
    kind: Any = jsonschema.Draft202012Validator
    if isinstance(schema.get("$schema"), str):
        kind = jsonschema.validators.validator_for(schema, kind)
    try:
        kind.check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        return f"at {error.json_path}: {error.message:.200}"
    # The registry is empty, so that no reference is ever fetched.
    return jsonschema.validators.extend(kind, {"pattern": pattern})(schema, registry=Registry())


def schema_errors(schemas: list[Any]) -> list[str | None]:
    """For each schema, why it is not valid."""
    validators = [_validator(json.dumps(schema)) for schema in schemas]
    return [each if isinstance(each, str) else None for each in validators]


def broken_rule(schema: Any, value: Any) -> str | None:
    """A schema that is not valid has no rules."""
    import jsonschema

    validator = _validator(json.dumps(schema))
    error = None if isinstance(validator, str) else jsonschema.exceptions.best_match(validator.iter_errors(value))
    return f"{error.json_path}: {error.message:.200}" if error else None


_JOBS: dict[str, Callable[..., Any]] = {
    job.__name__: job for job in (render, check_grammar, convert_gbnf, schema_errors, broken_rule)
}


def _limit(kind: int, amount: int) -> None:
    with contextlib.suppress(ValueError):  # the hard limit is lower already
        resource.setrlimit(kind, (amount, resource.getrlimit(kind)[1]))


def _serve(memory: int) -> None:
    _limit(resource.RLIMIT_CORE, 0)
    _limit(resource.RLIMIT_DATA, memory)
    for line in sys.stdin:
        name, arguments, seconds = json.loads(line)
        _limit(resource.RLIMIT_CPU, math.ceil(time.process_time()) + seconds)
        try:
            answer = {"result": _JOBS[name](*arguments)}
        except MemoryError:
            answer = {"error": f"it needed more than {memory >> 20} MiB"}
        except Exception as error:  # a job runs someone else's program, which can fail in any way
            answer = {"error": f"{error!s:.500}"}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    threading.stack_size(4 << 20)  # half of the worker's, so that a grammar which passes here cannot overflow there
    threading.Thread(target=_serve, args=[int(sys.argv[1])]).start()

"""Renders one chat template, as a process of its own: JSON on stdin, and the text on stdout or the reason on stderr.

Jinja's sandbox keeps a template from reaching the system. Only the limits on a process can stop one that never ends.
"""

import contextlib
import json
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. It changes nothing in a prompt."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> jinja2.Environment:
    """Jinja as transformers sets it up, since that is what templates are written for."""
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment


def main() -> None:
    source, variables, limits = json.load(sys.stdin)
    with contextlib.suppress(
        ImportError, ValueError
    ):  # other systems lack these limits, and rely on the caller's timeout
        import resource

        resource.setrlimit(resource.RLIMIT_CPU, (limits["seconds"],) * 2)
        resource.setrlimit(resource.RLIMIT_DATA, (limits["bytes"],) * 2)
    written = 0
    try:
        for piece in _environment().from_string(source).generate(variables):
            written += len(piece)
            if written > limits["characters"]:
                _refuse(f"it wrote more than {limits['characters']:,} characters")
            sys.stdout.buffer.write(piece.encode())
    except MemoryError:
        sys.exit(f"it needed more than {limits['bytes'] >> 20} MiB")
    except Exception as error:  # a template is a program from the file, and can fail in any way
        sys.exit(f"{error!s:.500}")


if __name__ == "__main__":
    main()

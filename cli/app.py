"""The entry point, and the list of commands."""

import sys
from importlib.metadata import version
from typing import Annotated

import typer

from cli import inspect, run
from cli.parsing import StrictCommand

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help", "--usage"], "max_content_width": 120},
)
app.command(cls=StrictCommand)(run.run)
app.command(cls=StrictCommand)(inspect.inspect)

_OWN_FLAGS = ("-h", "--help", "--usage", "--version")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"longdraft {version('longdraft')}")
        raise typer.Exit


@app.callback()
def longdraft(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Long generations from GGUF models. Speed settings never change the text.

    With flags and no command, the command is `run`.
    """


def main() -> None:
    arguments = sys.argv[1:]
    if arguments and arguments[0].startswith("-") and arguments[0] not in _OWN_FLAGS:
        arguments.insert(0, "run")
    app(arguments, prog_name="longdraft")

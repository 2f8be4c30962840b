"""The list of commands, and which one a line with none means."""

import sys
from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any

import typer

from cli.parsing import HELP_FLAGS, StrictCommand

# The module that has each command's function. A run imports only its own, which makes the start shorter.
_COMMANDS = {
    "run": "cli.run",
    "chat": "cli.chat.command",
    "batch": "cli.batch.command",
    "resume": "cli.resume",
    "inspect": "cli.inspect",
    "doctor": "cli.doctor.command",
    "bench": "cli.bench.command",
    "serve": "cli.serve.command",
    "models": "cli.models.command",
}
_OWN_PARSERS = {"serve": "ServeCommand", "models": "ModelsCommand"}  # classes in those modules
_OWN_FLAGS = *HELP_FLAGS, "--version"
_RUN_FLAGS = {"prompt", "file", "messages", "list_devices", "raw", "save"}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"longdraft {version('longdraft')}")
        raise typer.Exit


def longdraft(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Long generations from GGUF models. Speed settings never change the text.

    With flags and no command, the command is `run` if there is a prompt or piped input, and otherwise `chat`.
    """


def command_group(names: Iterable[str] = _COMMANDS) -> Any:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": HELP_FLAGS, "max_content_width": 120},
    )
    app.callback()(longdraft)
    for name in names:
        module = import_module(_COMMANDS[name])
        parser = getattr(module, _OWN_PARSERS[name]) if name in _OWN_PARSERS else StrictCommand
        app.command(cls=parser)(getattr(module, name))
    return typer.main.get_command(app)


def _implied_command(group: Any, arguments: list[str]) -> str:
    given = group.commands["run"].names_in(arguments)
    has_prompt = given & _RUN_FLAGS or not (sys.stdin and sys.stdin.isatty())
    return "run" if has_prompt and not given & set(import_module(_COMMANDS["chat"]).CHAT_FLAGS.split()) else "chat"


def main() -> None:
    arguments = sys.argv[1:]
    first = arguments[0] if arguments else ""
    if first.startswith("-") and first not in _OWN_FLAGS:
        group = command_group(["run", "chat"])
        arguments.insert(0, _implied_command(group, arguments))
    else:
        group = command_group([first] if first in _COMMANDS else _COMMANDS)
    group(arguments, prog_name="longdraft")

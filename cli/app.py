"""The list of commands, and which one a line with none means."""

import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer

from cli import inspect, resume, run
from cli.batch.command import batch
from cli.bench.command import bench
from cli.chat.command import CHAT_FLAGS, chat
from cli.doctor.command import doctor
from cli.parsing import HELP_FLAGS, StrictCommand
from cli.serve.command import ServeCommand, serve

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": HELP_FLAGS, "max_content_width": 120},
)
for command in (run.run, chat, batch, resume.resume, inspect.inspect, doctor, bench):
    app.command(cls=StrictCommand)(command)
app.command(cls=ServeCommand)(serve)

_OWN_FLAGS = *HELP_FLAGS, "--version"
_RUN_FLAGS = {"prompt", "file", "messages", "list_devices", "raw", "save"}


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"longdraft {version('longdraft')}")
        raise typer.Exit


@app.callback()
def longdraft(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Long generations from GGUF models. Speed settings never change the text.

    With flags and no command, the command is `run` if there is a prompt or piped input, and otherwise `chat`.
    """


def _implied_command(group: Any, arguments: list[str]) -> str:
    given = group.commands["run"].names_in(arguments)
    has_prompt = given & _RUN_FLAGS or not (sys.stdin and sys.stdin.isatty())
    return "run" if has_prompt and not given & set(CHAT_FLAGS.split()) else "chat"


def main() -> None:
    group, arguments = typer.main.get_command(app), sys.argv[1:]
    if arguments and arguments[0].startswith("-") and arguments[0] not in _OWN_FLAGS:
        arguments.insert(0, _implied_command(group, arguments))
    group(arguments, prog_name="longdraft")

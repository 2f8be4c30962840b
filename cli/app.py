"""The list of commands, and which one a line with none means."""

import difflib
import functools
import os
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from longdraft.cli.flags.config import Config
from longdraft.cli.flags.parsing import HELP_FLAGS, ActionCommand, StrictCommand
from longdraft.cli.terminal.messages import BAD_INPUT, say, show
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import listen

# The module that has each command's function. A run imports only its own, which makes the start shorter.
_COMMANDS = {
    "run": "longdraft.cli.commands.run",
    "chat": "longdraft.cli.commands.chat.command",
    "batch": "longdraft.cli.commands.batch.command",
    "resume": "longdraft.cli.commands.resume",
    "show": "longdraft.cli.commands.show",
    "verify": "longdraft.cli.commands.verify",
    "fork": "longdraft.cli.commands.fork",
    "inspect": "longdraft.cli.commands.inspect",
    "doctor": "longdraft.cli.commands.doctor.command",
    "bench": "longdraft.cli.commands.bench.command",
    "serve": "longdraft.cli.commands.serve.command",
    "models": "longdraft.cli.commands.models.command",
    "chats": "longdraft.cli.commands.chats",
}
# Commands of Ollama and of similar tools. As a whole prompt, such a word is far more likely a mistake.
_OTHERS_COMMANDS = {"list": "models", "ls": "models", "pull": "models pull", "rm": "models rm"}
_OTHERS_COMMANDS |= dict.fromkeys(("ps", "status"), "models")
_WITH_ACTIONS = "models", "chats"
_OWN_FLAGS = *HELP_FLAGS, "--version", "--install-completion", "--show-completion"
_RUN_FLAGS = {"prompt", "file", "messages", "list_devices", "raw", "save"}
_CHAT_FLAGS = {"starts_chat", "continues"}
_COMPLETING = "_LONGDRAFT_COMPLETE"  # the shell sets this variable when Tab is pressed
_EXAMPLES = """\b
Examples:
  longdraft models pull HuggingFaceTB/SmolLM3-3B     download a model
  longdraft -m model.gguf                            chat
  longdraft -m model.gguf "Why is the sky blue?"     write one reply
  longdraft serve -m model.gguf                      serve OpenAI and Anthropic clients
  longdraft run --help                               list a command's flags
"""


def _print_version(wanted: bool) -> None:
    if wanted:
        from longdraft.runtime.storage.arithmetic import release_number  # slow to import

        print(f"longdraft {release_number()}")
        raise typer.Exit


def longdraft(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Long generations from GGUF models. Speed settings never change the text.

    With no command, longdraft does `run` if there is a prompt or piped input, and otherwise `chat`.
    """


@functools.cache
def _commands_by_flag() -> dict[str, list[str]]:
    """It imports every command, so a parser asks it only about a flag that the running command lacks."""
    found: dict[str, list[str]] = {}
    for name, command in command_group().commands.items():
        for option in command.params:
            for spelling in (*option.opts, *option.secondary_opts):
                found.setdefault(spelling, []).append(name)
    return found


class _Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing and args and args[0] not in _COMMANDS:  # Tab was pressed on a line with no command
            args = ["run", *args]
        return super().parse_args(ctx, args)


def command_group(names: Iterable[str] = _COMMANDS) -> Any:
    app = typer.Typer(
        cls=_Group,
        epilog=_EXAMPLES,
        add_completion=names is _COMMANDS,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": HELP_FLAGS, "max_content_width": 120},
    )
    app.callback()(longdraft)
    for name in names:
        module = import_module(_COMMANDS[name])
        parser = ActionCommand if name in _WITH_ACTIONS else getattr(module, "PARSER", StrictCommand)
        app.command(cls=parser)(getattr(module, name))
    group: Any = typer.main.get_command(app)
    for command in group.commands.values():
        command.commands_by_flag = _commands_by_flag
    return group


def _implied_command(group: Any, arguments: list[str]) -> str:
    run, chat = group.commands["run"], group.commands["chat"]
    if chat.names_in(arguments) & _CHAT_FLAGS:
        return "chat"
    operands = run.read(arguments).operands
    if operands and "--" not in arguments and (command := _command_like(operands[0])):
        say(f"error: {operands[0]!r} looks like the command `longdraft {command}`, which goes first on the line.")
        say(f"To use that word as the prompt, write: longdraft run {operands[0]}")
        sys.exit(BAD_INPUT)
    has_prompt = operands or run.names_in(arguments) & _RUN_FLAGS or not (sys.stdin and sys.stdin.isatty())
    return "run" if has_prompt else "chat"


def _command_like(word: str) -> str | None:
    """The command that a word is, or that it is a slip of the fingers for."""
    if word in _OTHERS_COMMANDS:
        return _OTHERS_COMMANDS[word]
    swapped = [name for name in _COMMANDS if sorted(name) == sorted(word)]
    return next(iter(swapped or difflib.get_close_matches(word, _COMMANDS, 1, 0.8)), None)


def _has_default_model() -> bool:
    if {"LLAMA_ARG_MODEL", "LLAMA_ARG_HF_REPO"} & os.environ.keys():
        return True
    try:
        return Config().names_a_model()
    except BadInput:  # the command reports it
        return True


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["help"] and set(arguments[1:]) <= _COMMANDS.keys():
        arguments = [*arguments[1:], "--help"]
    first = arguments[0] if arguments else None
    if first in _COMMANDS:
        group = command_group([str(first)])
    elif first in _OWN_FLAGS or _COMPLETING in os.environ or not (arguments or _has_default_model()):
        group = command_group()
    else:
        group = command_group(["run", "chat"])
        arguments.insert(0, _implied_command(group, arguments))
    listen(show)
    group(arguments, prog_name="longdraft")

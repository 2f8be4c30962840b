"""Reads a chat's input from a terminal, with editing and history."""

import os
import sys
from collections.abc import Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from longdraft.cli.commands.chat.history import typed_lines_path
from longdraft.cli.commands.chat.type_ahead import TypeAhead
from longdraft.cli.process import is_ending
from longdraft.cli.terminal.messages import note, say, say_wrapped
from longdraft.gguf_loader.progress import note_once


class _FileHistory(FileHistory):
    """A full disk must not keep a message from being sent."""

    def store_string(self, string: str) -> None:
        try:
            super().store_string(string)
        except OSError as error:
            note_once(f"input history is not kept: {error}")


def _history() -> History:
    path = typed_lines_path()
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError as error:
        note(f"input history is not kept: {error}")
        return InMemoryHistory()
    return _FileHistory(path)


def _keys(multiline: bool) -> KeyBindings:
    """With `multiline`, Enter alone starts a new line, and the other two send."""
    keys = KeyBindings()

    def act(event: KeyPressEvent, sends: bool) -> None:
        if sends or (multiline and event.current_buffer.text.startswith("/")):
            event.current_buffer.validate_and_handle()
        else:
            event.current_buffer.insert_text("\n")

    @keys.add("enter")
    def _(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if marked := buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
            buffer.delete_before_cursor()
        act(event, marked == multiline)

    keys.add("escape", "enter")(lambda event: act(event, multiline))
    return keys


def typed_lines(commands: list[str], multiline: bool, keeps_history: bool, type_ahead: TypeAhead) -> Iterator[str]:
    session = PromptSession[str](
        "> ",
        multiline=True,
        prompt_continuation="  ",
        key_bindings=_keys(multiline),
        history=_history() if keeps_history else InMemoryHistory(),
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        output=create_output(sys.stderr),
    )
    say_wrapped(f"Type a message and press {'Alt-' * multiline}Enter. /help lists the commands.")
    while True:
        try:
            # SIGTERM must find the usual handler of Ctrl-C.
            yield session.prompt(default=type_ahead.take(), handle_sigint=False)
        except KeyboardInterrupt:
            if is_ending():
                raise
            say("[Ctrl-D or /exit leaves]")
        except EOFError:
            return

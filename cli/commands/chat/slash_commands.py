"""What each line of a chat does: a message, or a command that starts with a slash."""

import dataclasses
import json
import os
import re
import textwrap
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from longdraft.cli.commands.chat import desktop
from longdraft.cli.commands.chat.history import write_chat
from longdraft.cli.commands.chat.session import ChatSession
from longdraft.cli.commands.chat.switching import switch_model
from longdraft.cli.commands.chat.type_ahead import ANSWER_KEY_NAME
from longdraft.cli.flags.attachments import read_attachments
from longdraft.cli.flags.fields import spellings
from longdraft.cli.flags.load import draft_options
from longdraft.cli.terminal.messages import say, say_wrapped
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.chat_input import as_tools
from longdraft.runtime.chat.conversation import FORMAT, Conversation
from longdraft.runtime.config.drafter_choice import redrafted
from longdraft.runtime.config.names import COMMAND_LINE
from longdraft.runtime.errors import TooLong
from longdraft.runtime.generation.events import Finished
from longdraft.runtime.options import SEEDS
from longdraft.runtime.text_files import STANDARD_STREAM, read_json
from longdraft.runtime.wording import counted

HELP = {
    "/help": "Show this list.",
    "/retry": "Answer the last message again, with a new seed.",
    "/continue": "Go on with the last reply, where it stopped.",
    "/answer": "Close the thought of the last reply, and get its answer.",
    "/history": "Show all turns.",
    "/model [NAME]": "Show the model, or go on with another.",
    "/undo": "Forget the last message and its reply.",
    "/system [TEXT]": "Show or replace the system message; `none` removes it.",
    "/attach FILE": "Put a text file before the next message. /read FILE does the same.",
    "/edit [TEXT]": "Write the next message in $EDITOR.",
    "/copy": "Copy the last answer to the clipboard.",
    "/save FILE": "Write the chat. /save! also replaces a file that this chat did not write or load.",
    "/load FILE": "Go on with a saved chat, or with OpenAI messages.",
    "/clear": "Forget all turns, and keep the system message.",
    "/set [NAME VALUE]": "Show or change a flag, as in /set temp 0.2, /set temp default or /set reasoning off.",
    "/exit": "Leave. So does Ctrl-D.",
}
_KEYS = (
    "Alt-Enter, or a backslash at the end, starts a new line. Ctrl-C stops a reply. "
    f"{ANSWER_KEY_NAME} ends a thought, so that the answer comes now. // starts a message with a slash."
)
_COMMAND = re.compile(r"/([a-z]+!?)(?:\s+(.*))?", re.S)
_SYNONYMS = {"save!": "save_over", "quit": "exit", "read": "attach"}
# Of these groups of flags, /set changes only some.
_SETTABLE = {
    "draft": ("spec_types", "longest", "shortest", "min_probability", "ngram_size"),
    "prompt": ("reasoning", "effort"),
}


def _path(command: str, typed: str) -> Path:
    if not typed:
        raise BadInput(f"{command} needs a file name.")
    return Path(os.path.expanduser(typed[1:-1] if typed[0] == typed[-1] in "'\"" else typed))


class SlashCommands:
    def __init__(
        self, session: ChatSession, convert: Callable[[str, str], Any], attached: list[str], own: list[Path]
    ) -> None:
        """`convert` checks the value of a flag, given by its field's name, as the command line would.

        `attached` goes with the first message, and /save may replace the files in `own`.
        """
        self._session, self._convert = session, convert
        self._attached = attached
        self._own_files = {path.resolve() for path in own}

    def take(self, line: str) -> Finished | None:
        if re.search("[\ud800-\udfff]", line):
            raise BadInput(f"The line {line[:30]!a} is not UTF-8 text.")
        if match := _COMMAND.fullmatch(line.strip()):
            name = _SYNONYMS.get(match[1], match[1])
            if not (command := getattr(self, f"_do_{name}", None)):
                raise BadInput(
                    f"There is no /{match[1]:.40}. /help lists the commands; // starts a message with a slash."
                )
            if match[2] and f"/{name}" in HELP:
                raise BadInput(f"/{name} takes nothing after it. // starts a message with a slash.")
            return command(match[2] or "")
        return self.send(line[line.startswith("//") :]) if line.strip() else None

    def send(self, text: str) -> Finished:
        before = self._session.conversation
        try:
            return self._session.answer(before.asked("\n\n".join([*self._attached, text])))
        except TooLong:
            if self._attached:
                say("[the attached files are dropped]")
            self._attached = []
            raise
        finally:
            if self._session.conversation is not before:
                self._attached = []

    def _last_turn(self) -> Conversation:
        if not self._session.conversation.turns:
            raise BadInput("The chat has no turn yet.")
        return self._session.conversation

    def _do_help(self, _: str) -> None:
        for name, text in HELP.items():
            say_wrapped(text, f"{name:<19}")
        say_wrapped(_KEYS)

    def _do_exit(self, _: str) -> None:
        raise EOFError

    def _do_retry(self, _: str) -> Finished:
        asked, settings = self._last_turn().unanswered(), self._session.settings
        settings.sampling = replace(settings.sampling, seed=(settings.sampling.seed + 1) % SEEDS)
        say(f"[seed {settings.sampling.seed}]")
        return self._session.answer(asked)

    def _do_continue(self, _: str) -> Finished:
        return self._session.answer(self._unfinished("/continue"))

    def _do_answer(self, _: str) -> Finished:
        asked = self._unfinished("/answer")
        if asked.turns[-1][-1]["content"]:
            raise BadInput("The last reply has begun its answer already. /continue goes on with that.")
        return self._session.answer(asked, closes_thought=True)

    def _unfinished(self, command: str) -> Conversation:
        asked, settings = self._last_turn(), self._session.settings
        if not asked.last_reply or "tool_calls" in asked.last_reply:
            raise BadInput(f"The last turn has no text for {command} to go on with.")
        options = self._session.requests.options(settings.stop, settings.sampling)
        if options.schema is not None or options.grammar is not None or options.tool_choice == "required":
            raise BadInput(f"{command} cannot go on with a reply that keeps to a schema or a grammar. Use /retry.")
        return asked

    def _do_history(self, _: str) -> None:
        conversation = self._last_turn()
        for number, turn in enumerate(conversation.turns, 1):
            say(f"[turn {number}{', which the model no longer sees' if number <= conversation.dropped else ''}]")
            for message in turn:
                calls = [f"(calls {call['function']['name']})" for call in message.get("tool_calls", ())]
                say(f"{message['role']}: {' '.join(filter(None, [message['content'], *calls]))}")

    def _do_model(self, typed: str) -> None:
        if typed:
            switch_model(self._session, _path("/model", typed))
        say(f"[model {self._session.engine.target.file.path}]")

    def _do_undo(self, _: str) -> None:
        self._session.conversation = self._last_turn().undone()
        say("[the last turn is forgotten]")

    def _do_clear(self, _: str) -> None:
        self._session.conversation, self._attached = Conversation(self._session.conversation.system), []
        self._session.is_another_chat = True
        say("[all turns are forgotten]")

    def _do_system(self, text: str) -> None:
        if text:
            self._session.conversation = replace(self._session.conversation, system=None if text == "none" else text)
        say(f"[system message: {self._session.conversation.system or 'none'}]")

    def _do_attach(self, typed: str) -> None:
        path = _path("/attach", typed)
        self._attached += read_attachments("/attach", [path.absolute() if path == STANDARD_STREAM else path])
        say(f"[{path.name} will go with the next message]")

    def _do_edit(self, draft: str) -> Finished | None:
        text = desktop.written_in_editor(draft)
        if not text.strip():
            say("[the message is empty, so nothing was sent]")
            return None
        say(textwrap.indent(text, "> "))
        return self.send(text)

    def _do_copy(self, _: str) -> None:
        last = self._last_turn().turns[-1][-1]
        if last["role"] != "assistant" or not last["content"]:
            raise BadInput("The last turn has no answer to copy.")
        say(f"[the last answer {desktop.copy(str(last['content']))}]")

    def _do_save(self, typed: str) -> None:
        if (path := _path("/save", typed)).exists() and path.resolve() not in self._own_files:
            raise BadInput(f"{path} exists already. Give another name, or replace it with /save! {typed}")
        self._do_save_over(typed)

    def _do_save_over(self, typed: str) -> None:
        path = _path("/save!", typed).resolve()
        try:
            write_chat(path, self._session.saved())
        except OSError as error:
            raise BadInput(f"Cannot write {typed}: {error.strerror}.") from error
        self._own_files.add(path)
        say(f"[saved {counted(len(self._session.conversation.turns), 'turn')} in {typed}]")

    def _do_load(self, typed: str) -> None:
        saved = read_json("/load", path := _path("/load", typed))
        fields, conversation = saved if isinstance(saved, dict) else {}, Conversation.loaded(saved, typed)
        self._session.tools = as_tools(fields.get("tools"), typed) or self._session.opening.tools
        self._session.conversation, self._session.is_another_chat = conversation, True
        if fields.get("format") == FORMAT:  # any other file may hold more than a chat would write back
            self._own_files.add(path.resolve())
        say(f"[loaded {counted(len(conversation.turns), 'turn')}]")

    def _do_set(self, typed: str) -> None:
        settings, (name, value) = self._session.settings, [*typed.split(maxsplit=1), "", ""][:2]
        known = [
            (group, field, [each.lstrip("-").partition("/")[0] for each in spellings(field)])
            for group in ("sampling", "stop", "draft", "prompt")
            for field in dataclasses.fields(getattr(settings, group))
            if group not in _SETTABLE or field.name in _SETTABLE[group]
        ]
        chosen = [each for each in known if not name or name.lstrip("-").replace("_", "-") in each[2]]
        if not chosen:
            raise BadInput(f"{name:.40} cannot be set in a chat. /set lists what can.")
        if value:
            self._change(*chosen[0][:2], value)
        sampling = self._session.requests.sampling(settings.sampling, settings.stop)
        for group, field, names in chosen:
            shown = getattr(sampling if group == "sampling" else getattr(settings, group), field.name)
            value = "default" if shown is None else json.dumps(shown, ensure_ascii=False)
            say(f"[{next(name for name in names if len(name) > 1 and name != 'rea')} {value}]")

    def _change(self, group: str, field: dataclasses.Field[Any], value: str) -> None:
        session = self._session
        try:
            converted = field.default if value == "default" else self._convert(field.name, value)
            changed = replace(getattr(session.settings, group), **{field.name: converted})
        except typer.BadParameter as error:
            raise BadInput(error.format_message()) from error
        trial = replace(session.settings, **{group: changed})
        trial.sampling = session.requests.with_seed(trial.sampling)
        session.requests.sampling(trial.sampling, trial.stop)
        if group == "prompt":
            session.requests = session.requests.with_flags(trial.prompt)
        if group == "draft":
            trial.drafts = redrafted(trial.drafts, draft_options(trial.draft), COMMAND_LINE)
        vars(session.settings).update(vars(trial))

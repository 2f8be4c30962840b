"""Starts a chat, and feeds it lines until they end."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from longdraft.cli.commands.chat.autosave import Autosave
from longdraft.cli.commands.chat.history import last_chat, new_chat_path, read_chat
from longdraft.cli.commands.chat.session import ChatSession, ChatSettings
from longdraft.cli.commands.chat.slash_commands import HELP, SlashCommands
from longdraft.cli.commands.chat.switching import NO_TEMPLATE
from longdraft.cli.commands.chat.type_ahead import TypeAhead
from longdraft.cli.flags.attachments import is_anything_piped, read_attachments
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.departures import departures
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    InputFlags,
    LogprobFlags,
    MemoryFlags,
    ModelFlags,
    OutputFlags,
    PromptFlags,
    SamplingFlags,
    StopFlags,
)
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.prompt import read_question, typed_prompt, user_message
from longdraft.cli.flags.request import FlagRequests
from longdraft.cli.flags.saving import CacheFlags, RecoveryFlags
from longdraft.cli.process import is_ending
from longdraft.cli.terminal.messages import BAD_INPUT, FAILED, INTERRUPTED, note, say
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.chat_input import ChatInput, as_tools
from longdraft.runtime.chat.conversation import Conversation
from longdraft.runtime.errors import describe
from longdraft.runtime.generation.events import Finished
from longdraft.runtime.llm_engine import TURN_SNAPSHOTS, Workload
from longdraft.runtime.text_files import STANDARD_STREAM, piped_lines
from longdraft.runtime.wording import counted

CHAT_FLAGS = "-cnv --conversation -i --interactive -if --interactive-first"
_RECAP = 2000  # characters at the end of each message of a continued chat's last turn
_MOST_TRIMS = 1000


@dataclass(frozen=True)
class ChatFlags:
    starts_chat: Annotated[bool, flag(CHAT_FLAGS, "On a line with no command, start a chat.")] = False
    single_turn: Annotated[bool, flag("-st --single-turn", "Leave after the first reply.")] = False
    multiline: Annotated[bool, flag("-mli --multiline-input", "Enter starts a new line, and Alt-Enter sends.")] = False
    continues: Annotated[bool, flag("--continue", "Go on with the last chat, with its model and its flags.")] = False
    plain: Annotated[bool, flag("--plain", "Print replies as the model wrote them, without drawing Markdown.")] = False
    no_history: Annotated[
        bool, flag("--no-history", "Keep neither this chat nor its typed lines, and use no disk cache.")
    ] = False
    save: Annotated[Path | None, flag("--save", "Write the chat to this file after each turn.", value="FILE")] = None


@with_flag_groups
def chat(
    source: ModelFlags,
    own: ChatFlags,
    given: InputFlags,
    prompt: PromptFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
    draft: DraftFlags,
    memory: MemoryFlags,
    devices: DeviceFlags,
    cache: CacheFlags,
    recovery: RecoveryFlags,
    output: OutputFlags,
    logprobs: LogprobFlags,
    config: ConfigFlags,
    typed: Typed,
) -> None:
    """Talk in the terminal. A prompt is the first message. With piped input, each line is a message."""
    if STANDARD_STREAM in (given.attach or ()) and not (own.single_turn and _has_prompt(prompt, given)):
        raise BadInput("A chat reads its messages from standard input, so it cannot attach that. Use `longdraft run`.")
    first, attached = _first_message(prompt, given, own.single_turn)
    opening, dropped, trims, prompt_cache = read_question(prompt, first), 0, 0, cache.resolved()
    own_files = _own_files(own, prompt, opening)
    kept = last_chat() if own.continues else new_chat_path()
    if own.continues:
        opening, dropped, trims = _continued(kept, opening, prompt, typed)
    with engine_for(EngineFlags(source, draft, memory, devices), recovery.recovers) as engine:
        requests = FlagRequests(engine, prompt, logprobs.shown_in(output), opening, typed)
        if not requests.builder.prompter:
            raise BadInput(NO_TEMPLATE)
        sampling = requests.with_seed(sampling)
        engine.departures = departures(engine, requests.sampling(sampling, stop), prompt, typed)
        engine.plan_memory(
            Workload(snapshots=TURN_SNAPSHOTS, on_disk=None if own.no_history else "replies"), sampling.seed
        )
        engine.load()
        settings = ChatSettings(sampling, stop, draft, engine.drafts, prompt)
        origins = typed.settings.origins(omit_command_line=True)
        type_ahead = TypeAhead() if sys.stdin.isatty() and not own.single_turn else None
        session = ChatSession(
            engine,
            requests,
            settings,
            output,
            opening,
            prompt.keeps_thoughts,
            prompt_cache,
            origins,
            not own.plain,
            type_ahead,
        )
        session.conversation = replace(session.conversation, dropped=dropped, trims=trims)
        autosave = Autosave(session, None if own.no_history else kept, own.save)
        actions = _actions(session, SlashCommands(session, typed.convert, attached, own_files), own)
        try:
            code = _converse(actions, own.single_turn, autosave.keep)
        finally:
            session.engine.executor.shut_down()  # /model may have replaced the first
    raise typer.Exit(code)


def _has_prompt(prompt: PromptFlags, given: InputFlags) -> bool:
    return any(source is not None for source in (given.text, prompt.prompt, prompt.file))


def _first_message(prompt: PromptFlags, given: InputFlags, single_turn: bool) -> tuple[str | None, list[str]]:
    """Return the command line's message, or else the attachments that wait for the first typed one."""
    if single_turn and _has_prompt(prompt, given):
        return user_message(prompt, given), []  # this chat reads no lines, so it treats a pipe as `run` does
    first, attached = typed_prompt(prompt, given), read_attachments("--attach", given.attach or [])
    if first is None:
        return None, attached
    if given.text is not None and is_anything_piped():
        note("each piped line is a message of its own; add -st to send the piped text with the prompt")
    return "\n\n".join([*attached, first]), []


def _has_preset_system(typed: Typed) -> bool:
    keys = map(typed.settings.from_files, ("system", "system_file"))
    return any(key and key.source == "preset" for key in keys)


def _own_files(own: ChatFlags, prompt: PromptFlags, opening: ChatInput) -> list[Path]:
    """The files that /save may replace. A file of --messages is not one if it has fields that a chat would lose."""
    is_a_chat = opening.settings.keys() <= {"format", "version", "continue"}
    files = [prompt.messages.resolve()] if prompt.messages and is_a_chat else []
    if not own.save:
        return files
    if own.save.exists() and own.save.resolve() not in files:
        raise BadInput(f"{own.save} exists already. To go on with it, add --messages {own.save}.")
    if not own.save.resolve().parent.is_dir():
        raise BadInput(f"Cannot write {own.save}, since its folder does not exist.")
    return [*files, own.save]


def _continued(path: Path, opening: ChatInput, prompt: PromptFlags, typed: Typed) -> tuple[ChatInput, int, int]:
    """The kept chat, followed by the command line's message. Also return its `dropped` and its `trims`."""
    if prompt.messages:
        raise BadInput("--continue and --messages each name a chat. Use one of them.")
    saved, _, dropped = read_chat(path)
    earlier, added = Conversation.loaded(saved, str(path)), Conversation.of(opening.messages)
    system = added.system if typed & {"system", "system_file"} or _has_preset_system(typed) else earlier.system
    say(f"[continuing {path.name}, which has {counted(len(earlier.turns), 'turn')}]")
    if earlier.turns and sys.stdin.isatty():
        for message in earlier.turns[-1]:
            text = str(message["content"])
            say(f"[{message['role']}: {'...' if len(text) > _RECAP else ''}{text[-_RECAP:]}]")
    messages = Conversation(system, earlier.turns + added.turns).messages()
    tools = opening.tools or as_tools(saved.get("tools"), str(path))
    trims = saved["continue"].get("trims") if isinstance(saved.get("continue"), dict) else 0
    trims = trims if type(trims) is int and 0 <= trims <= _MOST_TRIMS else 0
    return replace(opening, messages=messages, tools=tools), max(min(dropped, len(earlier.turns) - 1), 0), trims


def _actions(session: ChatSession, commands: SlashCommands, own: ChatFlags) -> Iterator[Callable[[], Finished | None]]:
    opening = session.conversation
    if opening.turns and opening.turns[-1][-1]["role"] != "assistant":
        session.conversation = replace(opening, turns=opening.turns[:-1])
        yield partial(session.answer, opening)
    if sys.stdin.isatty():
        from longdraft.cli.commands.chat.keyboard import typed_lines  # prompt_toolkit is slow to import

        lines = typed_lines(
            [name.split()[0] for name in HELP], own.multiline, not own.no_history, session.type_ahead or TypeAhead()
        )
    else:
        lines = piped_lines()
    yield from (partial(commands.take, line) for line in lines)


def _converse(actions: Iterator[Callable[[], Finished | None]], single_turn: bool, keep: Callable[[], None]) -> int:
    """A person sees each error and goes on. A script gets the first one's exit code at the end."""
    code, is_scripted = 0, single_turn or not sys.stdin.isatty()
    for action in actions:
        try:
            finished = action()
        except EOFError:
            break
        except KeyboardInterrupt:
            if is_scripted or is_ending():
                raise
            say("[interrupted]")
        except BrokenPipeError:
            raise
        except Exception as error:  # the chat is worth more than any one line
            say(f"error: {describe(error)}")
            code = code or (BAD_INPUT if isinstance(error, BadInput) else FAILED)
        else:
            if finished and finished.reason == "interrupt" and is_scripted:
                return INTERRUPTED
            if finished and single_turn:
                break
        finally:
            keep()
        if is_ending():
            return INTERRUPTED
    return code if is_scripted else 0

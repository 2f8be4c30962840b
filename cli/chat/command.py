"""Starts a chat, and feeds it lines until they end."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import typer

from cli.chat.commands import HELP, Commands
from cli.chat.talk import Settings, Talk
from cli.flags import (
    DeviceFlags,
    DraftFlags,
    LogprobFlags,
    MemoryFlags,
    ModelFlags,
    OutputFlags,
    PromptFlags,
    SamplingFlags,
    StopFlags,
    flag,
)
from cli.keeping_flags import TURN_SNAPSHOTS, CacheFlags, RecoveryFlags
from cli.load_flags import EngineFlags
from cli.messages import BAD_INPUT, FAILED, INTERRUPTED, say
from cli.parsing import Typed, with_flag_groups
from cli.prepared import Prepared
from cli.process import is_ending
from cli.prompt import read_question
from cli.request import FlagRequests, with_seed
from cli.text_files import piped_lines
from gguf_loader.errors import BadInput
from runtime.errors import describe
from runtime.generation.events import Finished

CHAT_FLAGS = "-cnv --conversation -i --interactive -if --interactive-first"


@dataclass(frozen=True)
class ChatFlags:
    implied: Annotated[bool, flag(CHAT_FLAGS, "With no command, choose this one.")] = False
    single_turn: Annotated[bool, flag("-st --single-turn", "Leave after the first reply.")] = False
    multiline: Annotated[bool, flag("-mli --multiline-input", "Enter starts a new line, and Alt-Enter sends.")] = False


@with_flag_groups
def chat(
    source: ModelFlags,
    own: ChatFlags,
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
    typed: Typed,
) -> None:
    """Talk in the terminal. -p is the first message. With piped input, each line is one."""
    opening = read_question(prompt, needs_text=False)
    sampling = with_seed(sampling, opening)
    with Prepared(EngineFlags(source, draft, memory, devices), recovery.recovers) as prepared:
        requests = FlagRequests(prepared, prompt, logprobs.shown_in(output), opening)
        if not requests.template:
            raise BadInput("A chat needs a chat template. Give one with --chat-template-file, or use `longdraft run`.")
        requests.sampling(sampling, stop)
        prepared.settle(prepared.plan_request(snapshots=TURN_SNAPSHOTS), sampling.seed)
        prepared.load()
        settings = Settings(sampling, stop, draft, prepared.drafts)
        talk = Talk(prepared, requests, settings, output, opening, prompt.keeps_thoughts, cache.resolved())
        code = _converse(_actions(talk, Commands(talk, typed.convert), own.multiline), own.single_turn)
    raise typer.Exit(code)


def _actions(talk: Talk, commands: Commands, multiline: bool) -> Iterator[Callable[[], Finished | None]]:
    opening = talk.conversation
    if opening.turns and opening.turns[-1][-1]["role"] != "assistant":
        talk.conversation = replace(opening, turns=opening.turns[:-1])
        yield partial(talk.answer, opening)
    if sys.stdin.isatty():
        from cli.chat.keyboard import typed_lines  # prompt_toolkit is slow to import

        lines = typed_lines([name.split()[0] for name in HELP], multiline)
    else:
        lines = piped_lines()
    yield from (partial(commands.take, line) for line in lines)


def _converse(actions: Iterator[Callable[[], Finished | None]], single_turn: bool) -> int:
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
        if is_ending():
            return INTERRUPTED
    return code if is_scripted else 0

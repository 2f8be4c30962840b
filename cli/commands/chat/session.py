"""Gets the replies of a chat, and keeps it within the context."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from longdraft.cli.commands.chat.type_ahead import TypeAhead
from longdraft.cli.flags.groups import DraftFlags, OutputFlags, PromptFlags, SamplingFlags, StopFlags
from longdraft.cli.flags.request import FlagRequests
from longdraft.cli.process import on_ctrl_c
from longdraft.cli.terminal.messages import say, say_in_parts
from longdraft.cli.terminal.printer import ENDINGS, ReplyPrinter
from longdraft.cli.terminal.screen import Screen
from longdraft.runtime.chat.chat_input import ChatInput
from longdraft.runtime.chat.conversation import Conversation
from longdraft.runtime.chat.messages import Message
from longdraft.runtime.chat.transcript import ParseSettings, Transcript
from longdraft.runtime.config.drafter_choice import DrafterChoice
from longdraft.runtime.errors import TooLong
from longdraft.runtime.generation.events import Event, Finished, Note, Token
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.request import Request
from longdraft.runtime.requests.budgets import closing_budget
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.worker.job import Job, PromptCache

_FEWEST_CHARACTERS = 32  # A shorter text is not worth trimming.


@dataclass
class ChatSettings:
    """What /set can change."""

    sampling: SamplingFlags
    stop: StopFlags
    draft: DraftFlags
    drafts: DrafterChoice
    prompt: PromptFlags


@dataclass
class ChatSession:
    engine: LLMEngine
    requests: FlagRequests
    settings: ChatSettings
    output: OutputFlags
    opening: ChatInput  # the messages and the tools of the command line
    keeps_thoughts: bool
    prompt_cache: PromptCache | None  # for the first reply
    origins: dict[str, Any]  # the `settings` of --json
    markdown: bool
    type_ahead: TypeAhead | None  # on a terminal
    is_another_chat: bool = False  # since the chat was last kept

    def __post_init__(self) -> None:
        self.conversation, self.tools = Conversation.of(self.opening.messages), self.opening.tools

    def saved(self) -> dict[str, Any]:
        return self.conversation.saved(self.tools.described if self.tools else None)

    def answer(self, asked: Conversation, closes_thought: bool = False) -> Finished:
        """A last reply is continued. The conversation changes only if some text comes."""
        self._stop = replace(self.settings.stop, budget=0) if closes_thought else self.settings.stop
        self._asked, request, parsing = self._fitted(asked, 0)
        is_data = request.grammar or request.schema is not None
        screen = partial(Screen, markdown=self.markdown and not is_data, ends_line=True)
        reply = self.engine.collector(request, parsing)
        printer = ReplyPrinter(reply, self.output, self.origins, screen)
        try:
            with on_ctrl_c(self.engine.executor.interrupt), self._reading_keys(reply):
                finished = printer.take(self._events(reply, _notes(self.conversation, self._asked)))
        finally:
            if reply.tokens:
                message = self._message(reply.fields()["raw_text"], parsing, asked.last_reply)
                self.conversation = self._asked.answered(message)
        if not reply.tokens:
            say("[there is no reply, so the message is left out of the chat]")
            return finished
        used = reply.prompt.total + len(reply.tokens) - finished.stats.resumed_tokens
        if request.shift:
            used -= finished.stats.context_shifts * request.shift.dropped
        date = [f"date {request.template_date}"] if request.template_date else []
        ending = [] if finished.reason == "eos" else [ENDINGS[finished.reason]]
        say_in_parts([*printer.figures(finished.stats), f"context {used:,} of {self.engine.context:,}", *date, *ending])
        return finished

    def _reading_keys(self, reply: ReplyCollector) -> AbstractContextManager[None]:
        def answer_now() -> None:
            closing = closing_budget(self.engine.tokenizer, reply.parsing, reply.request.segments[-1])
            self.engine.executor.answer_now(closing)

        return self.type_ahead.reading(answer_now) if self.type_ahead else nullcontext()

    def _fitted(self, asked: Conversation, done: int) -> tuple[Conversation, Request, ParseSettings]:
        """Shorten the conversation until the prompt, and `done` tokens of the reply, leave room for one more."""
        while True:
            try:
                question = ChatInput(asked.messages(), self.tools)
                request, parsing = self.requests.build(question, self._stop, self.settings.sampling)
                request = request.shifting_at(self.engine.context)
                request.check(self.engine.context, done + 1)
                return asked, request, parsing
            except TooLong:
                if not (shorter := asked.shortened(_FEWEST_CHARACTERS) or asked.last_turn_alone()):
                    raise
                asked = shorter

    def _events(self, reply: ReplyCollector, notes: list[Note]) -> Iterator[Event]:
        """A reply that fills the context goes on after the conversation has been shortened."""
        request = reply.request
        done: list[Token] = []
        while True:
            yield from notes
            job = Job(request, self.settings.drafts.drafting, tuple(done), prompt_cache=self.prompt_cache)
            self.prompt_cache = None
            for event in self.engine.events(job, reply):
                if isinstance(event, Token):
                    if event.index < len(done):  # it was shown before the conversation was shortened
                        continue
                    done.append(event)
                if not isinstance(event, Finished):
                    yield event
            assert isinstance(event, Finished)
            # Each cut costs a prefill of the whole context, so it must free a fair part of that.
            shorter = self._asked.shortened(max(self.engine.context // 4, _FEWEST_CHARACTERS))
            if event.reason != "context" or not shorter:
                yield event
                return
            seen_before = self._asked
            self._asked, request, _ = self._fitted(shorter, len(done))
            request = replace(request, later_segments=reply.request.later_segments)
            notes = _notes(seen_before, self._asked)

    def _message(self, raw_text: str, parsing: ParseSettings, continued: Message | None) -> Message:
        """Thoughts are kept apart however they were shown, since the template decides what becomes of them."""
        transcript = Transcript(replace(parsing, format="auto"))
        transcript.push(raw_text, is_last=True)
        fields = transcript.fields()
        thought, answer = fields["reasoning"], fields["text"]
        if continued:
            space = raw_text.removesuffix(raw_text.lstrip()) if thought and parsing.thinking else ""
            thought, answer = continued.get("reasoning_content", "") + space + thought, continued["content"] + answer
        calls = [{"type": "function", "function": call} for call in fields["tool_calls"]]
        keeps_thought = self.keeps_thoughts or not (answer or calls)  # /continue and /answer need an unfinished one
        parts = {"reasoning_content": thought if keeps_thought else "", "tool_calls": calls}
        return {"role": "assistant", "content": answer} | {key: part for key, part in parts.items() if part}


def _notes(before: Conversation, after: Conversation) -> list[Note]:
    """On what the model no longer sees."""
    lost = []
    if after.dropped > before.dropped:
        lost.append(f"the first {after.dropped} of {len(after.turns)} turns")
    if after.trims > (before.trims if after.dropped == before.dropped else 0):
        lost.append("the start of the turn before the last")
    return [Note(f"the context is full, so the model no longer sees {' or '.join(lost)}")] if lost else []

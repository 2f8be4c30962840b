"""Gets the replies of a chat, and keeps it within the context."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from longdraft.cli.flags.groups import DraftFlags, OutputFlags, SamplingFlags, StopFlags
from longdraft.cli.flags.request import FlagRequests
from longdraft.cli.process import on_ctrl_c
from longdraft.cli.terminal.messages import say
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
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.worker.job import Job, PromptCache


@dataclass
class ChatSettings:
    """What /set can change."""

    sampling: SamplingFlags
    stop: StopFlags
    draft: DraftFlags
    drafts: DrafterChoice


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
    last_read: Request | None = None  # a request for no tokens, whose prompt is the last prompt and its reply
    is_another_chat: bool = False  # since the chat was last kept

    def __post_init__(self) -> None:
        self.conversation, self.tools = Conversation.of(self.opening.messages), self.opening.tools

    def saved(self) -> dict[str, Any]:
        return self.conversation.saved(self.tools.described if self.tools else None)

    def answer(self, asked: Conversation) -> Finished:
        """The conversation changes only if some reply comes."""
        self._asked, (request, parsing), notes = self._fitted(asked, 0)
        is_data = request.grammar or request.schema is not None
        screen = partial(Screen, markdown=self.markdown and not is_data, ends_line=True)
        reply = self.engine.collector(request, parsing)
        printer = ReplyPrinter(reply, self.output, self.origins, screen)
        try:
            with on_ctrl_c(self.engine.executor.interrupt):
                finished = printer.take(self._events(reply, notes))
        finally:
            if reply.tokens:
                self.conversation = self._asked.answered(self._message(reply.fields()["raw_text"], parsing))
        if not reply.tokens:
            say("[there is no reply, so the message is left out of the chat]")
            return finished
        used = f"context {reply.prompt.total + len(reply.tokens) - finished.stats.resumed_tokens:,} of "
        date = [f"date {request.template_date}"] if request.template_date else []
        ending = [] if finished.reason == "eos" else [ENDINGS[finished.reason]]
        say(f"[{' | '.join([*printer.figures(finished.stats), f'{used}{self.engine.context:,}', *date, *ending])}]")
        return finished

    def _fitted(self, asked: Conversation, done: int) -> tuple[Conversation, tuple[Request, ParseSettings], list[Note]]:
        """Drop turns until the prompt, and `done` tokens of the reply, leave room for one more."""
        while True:
            try:
                question = ChatInput(asked.messages(), self.tools)
                request, parsing = self.requests.build(question, self.settings.stop, self.settings.sampling)
                request.check(self.engine.context, done + 1)
                break
            except TooLong:
                if not (shorter := asked.halved()):
                    raise
                asked = shorter
        dropped = asked.dropped > (self._asked if done else self.conversation).dropped
        text = f"the context is full, so the model no longer sees the first {asked.dropped} of {len(asked.turns)} turns"
        return asked, (request, parsing), [Note(text)] * dropped

    def _events(self, reply: ReplyCollector, notes: list[Note]) -> Iterator[Event]:
        """A reply that fills the context goes on after older turns are dropped."""
        request = reply.request
        done: list[int] = []
        while True:
            yield from notes
            job = Job(request, self.settings.drafts.drafting, tuple(done), prompt_cache=self.prompt_cache)
            self.prompt_cache = None
            for event in self.engine.events(job, reply):
                if isinstance(event, Token):
                    if event.index < len(done):  # it was shown before the turns were dropped
                        continue
                    done.append(event.id)
                if not isinstance(event, Finished):
                    yield event
            assert isinstance(event, Finished)
            read = (request.prompt + done)[: self.engine.context - 1]
            self.last_read = Request(read, request.sampling, max_tokens=0) if done else self.last_read
            if event.reason != "context" or not self._asked.halved():
                yield event
                return
            self._asked, (request, _), notes = self._fitted(self._asked, len(done))

    def _message(self, raw_text: str, parsing: ParseSettings) -> Message:
        """Thoughts are kept apart however they were shown, since the template decides what becomes of them."""
        transcript = Transcript(replace(parsing, format="auto"))
        transcript.push(raw_text, is_last=True)
        fields = transcript.fields()
        calls = [{"type": "function", "function": call} for call in fields["tool_calls"]]
        parts = {"reasoning_content": fields["reasoning"] if self.keeps_thoughts else "", "tool_calls": calls}
        return {"role": "assistant", "content": fields["text"]} | {key: part for key, part in parts.items() if part}

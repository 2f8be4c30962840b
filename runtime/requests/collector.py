"""Turns the events of one request into its reply. Every command, the server and `LLM` read their replies from here."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from longdraft.runtime.chat.reply_parser import Piece
from longdraft.runtime.chat.transcript import ParseSettings, Transcript
from longdraft.runtime.generation.events import (
    Event,
    Finished,
    Logprobs,
    NewSegment,
    PromptLogprobs,
    PromptProgress,
    Token,
)
from longdraft.runtime.request import Request
from longdraft.runtime.requests.openai_format import logprobs_entry

_CUT_OFF = "the reply was cut off, so its answer may not be the JSON that the schema asks for"


class ReplyCollector:
    """Only parsing tells the answer from a thought. So stop strings are matched here, and the worker is then told."""

    def __init__(
        self, request: Request, parsing: ParseSettings, piece: Callable[[int], bytes], provenance: Any = None
    ) -> None:
        self.request = request
        self.parsing = parsing
        self.on_event: Callable[[Event], object] = lambda _: None  # a run file sees each token and the end first
        self.on_stop: Callable[[], object] = lambda: None  # it is called for each event from a stop string on
        self.tokens: list[Token] = []
        self.prompt = PromptProgress(0, 0)
        self.prompt_logprobs: dict[int, Logprobs] = {}  # by position
        self.cached_tokens = 0
        self.thought_tokens = 0  # those that were sampled, without the tags
        self.is_thought_cut_off = False
        self.finished: Finished | None = None
        self.schema_fault: str | None = None  # why the answer is not valid, if it has a schema
        self._transcript = Transcript(parsing)
        self._stops_from, self._stops = request.last_stops()
        self.piece = piece
        self._provenance = provenance

    @property
    def stop_string(self) -> str | None:
        return self._transcript.stop_string

    @property
    def is_thinking(self) -> bool:
        return self._transcript.is_thinking

    @cached_property
    def final_answer(self) -> str:
        assert self.finished
        return str(self._transcript.fields()["text"])

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    @property
    def may_wait(self) -> bool:
        """Whether `take` can wait for the sandbox, which checks tool calls and JSON."""
        return bool(self.parsing.tools or self.request.schema is not None)

    def take(self, event: Event) -> list[Piece]:
        """Return the text and the calls that the event has completed."""
        pieces: list[Piece] = []
        if isinstance(event, PromptProgress):
            if not self.prompt.total:  # the first report gives the cache hit
                self.cached_tokens = event.tokens_read
            self.prompt = event
        elif isinstance(event, PromptLogprobs):
            self.prompt_logprobs.update(enumerate(event.logprobs, event.first))
        elif isinstance(event, Token) and self.stop_string is None:
            pieces = self._take_token(event)
        elif isinstance(event, NewSegment):
            self.on_event(event)
            self.request = self.request.with_segment(event.segment)
        elif isinstance(event, Finished):
            return self._finish(event)
        if self.stop_string is not None:
            self.on_stop()
        return pieces

    def flush(self) -> list[Piece]:
        """For a reply that has failed. Return what was held back."""
        return self._transcript.push("", is_last=True)

    def fields(self, error: Exception | None = None) -> dict[str, Any]:
        """Those of `--json`, for a reply that has finished or failed."""
        request, finished = self.request, self.finished
        fields = self._transcript.fields() | {"tokens": self.ids, "prompt_tokens": request.prompt}
        fields |= {"seed": request.seed, "stop_reason": finished.reason if finished else None}
        if finished:
            stats = {name: value for name, value in asdict(finished.stats).items() if value is not None}
            thought = {"reasoning_tokens": self.thought_tokens, "budget_reached": self.is_thought_cut_off}
            fields["stats"] = stats | thought
        else:
            fields["error"] = str(error)
        if forced := [token.index for token in self.tokens if token.is_forced]:
            fields["forced"] = forced
        if request.template_date:
            fields["template_date"] = request.template_date
        if request.schema is not None:
            fields["valid"] = finished is not None and self.schema_fault is None
        if request.logprobs is not None:
            fields["logprobs"] = [logprobs_entry(token.id, token.logprobs, self.piece) for token in self.tokens]
        return fields | {"provenance": self._provenance}

    def _take_token(self, token: Token) -> list[Piece]:
        self.on_event(token)
        self.tokens.append(token)
        if token.index == self._stops_from:
            self._transcript.set_stops(self._stops)
        was_thinking, pieces = self.is_thinking, self._transcript.push(token.text)
        if was_thinking and not self.is_thinking:
            self.is_thought_cut_off |= token.is_forced
        elif was_thinking and not token.is_forced and token.id not in self.request.ends:
            self.thought_tokens += 1
        return pieces

    def _finish(self, finished: Finished) -> list[Piece]:
        pieces = self._transcript.push(finished.text, is_last=True)
        self.finished = finished if self.stop_string is None else replace(finished, reason="stop")
        self.on_event(self.finished)
        if (schema := self.request.schema) is not None:
            # A reply that was cut off can hold a valid start of its answer, such as the first digits of a number.
            self.schema_fault = self._transcript.schema_fault(schema) if self.finished.reason == "eos" else _CUT_OFF
        return pieces

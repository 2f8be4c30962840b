"""Takes in a generation's events, and prints them as text, as one JSON object or as JSON Lines."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

from longdraft.cli.flags.groups import OutputFlags
from longdraft.cli.terminal.messages import note, write
from longdraft.cli.terminal.reply_progress import ReplyProgress
from longdraft.cli.terminal.screen import Screen, shares_a_stream
from longdraft.runtime.chat.reply_parser import Piece, Text
from longdraft.runtime.chat.tool_calls import BadCall, Call
from longdraft.runtime.chat.transcript import ParseSettings, Transcript
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.generation.events import Event, Finished, Note, PromptProgress, Stats, StopReason, Token
from longdraft.runtime.llm_engine import Prepared
from longdraft.runtime.request import Request
from longdraft.runtime.requests.openai_format import logprobs_entry

ENDINGS: dict[StopReason, str] = {
    "eos": "the model ended its reply",
    "length": "-n was reached",
    "stop": "a stop string appeared",
    "context": "the context is full; raise -c to go further",
    "loop": "the model was repeating itself",
    "interrupt": "interrupted",
}


def _as_event(piece: Piece) -> dict[str, Any] | None:
    if isinstance(piece, Text):
        kind = {"answer": "text", "thought": "reasoning"}.get(piece.kind)
        return {"type": kind, "text": piece.text} if kind else None
    if not isinstance(piece, Call | BadCall):
        return None
    return {"type": "tool_call" if isinstance(piece, Call) else "tool_call_error"} | dataclasses.asdict(piece)


def _speed(tokens: int, seconds: float) -> str:
    return f" at {tokens / seconds:.1f}/s" if tokens > 0 and seconds else ""


class Reply:
    def __init__(
        self,
        request: Request,
        parsing: ParseSettings,
        prepared: Prepared,
        output: OutputFlags | None,
        settings: dict[str, Any] | None = None,
        screen: Callable[[Callable[[], None]], Screen] = Screen,
    ) -> None:
        """With no `output`, nothing is printed but notes. `settings` is a field of the JSON, unless it is empty."""
        self._request, self._transcript, self._output = request, Transcript(parsing), output
        self._settings = settings
        self._progress = ReplyProgress()
        self._screen = screen(self._progress.close) if output and not (output.json or output.jsonl) else None
        self._piece = prepared.tokenizer.piece
        self._provenance = prepared.provenance
        self.schema_fault: str | None = None  # why the answer is not valid, if it has a schema
        self.tokens: list[Token] = []
        self.fields: dict[str, Any] = {}
        self.prompt = PromptProgress(0, 0)

    def take(self, events: Iterable[Event]) -> Finished:
        try:
            finished = self._stream(events)
        except KeyboardInterrupt:
            if not self.prompt.total:
                raise
            finished = Finished("interrupt", "", Stats(""))  # the worker was not waited for, so its figures are lost
        except BrokenPipeError:
            raise
        except (RunFailure, OSError) as error:
            self._close(stop_reason=None, error=str(error))
            raise
        self.finish(finished)
        return finished

    def add(self, event: Event) -> None:
        if isinstance(event, PromptProgress):
            self.prompt = event
        elif isinstance(event, Note):
            if self._screen:
                self._screen.make_room()
            note(event.text)
        elif isinstance(event, Token | Finished):
            if isinstance(event, Token):
                self.tokens.append(event)
            self._push(event.text)

    def finish(self, finished: Finished) -> None:
        stats = {name: value for name, value in dataclasses.asdict(finished.stats).items() if value is not None}
        self._close(stop_reason=finished.reason, stats=stats)
        if finished.reason == "stop" and self._transcript.is_thinking:
            note("a stop string appeared inside the thought, before the answer")
        if self.schema_fault and finished.reason != "interrupt" and (self._output or finished.reason == "eos"):
            note(self.schema_fault)

    def _check_answer(self, schema: dict[str, Any], reason: object) -> None:
        """A reply that was cut off can hold a valid start of its answer, such as the first digits of a number."""
        if reason == "eos":
            self.schema_fault = self._transcript.schema_fault(schema)
        else:
            self.schema_fault = "the reply was cut off, so its answer may not be the JSON that the schema asks for"
        self.fields["valid"] = self.schema_fault is None

    def _stream(self, events: Iterable[Event]) -> Finished:
        is_json_hidden = bool(self._output and (self._output.json or not shares_a_stream()))
        with closing(self._progress):
            for event in events:
                self._progress.show(event, self._screen.hides_text if self._screen else is_json_hidden)
                self.add(event)
        assert isinstance(event, Finished)
        return event

    def _push(self, text: str, is_last: bool = False) -> None:
        for piece in self._transcript.push(text, is_last):
            if self._screen:
                self._screen.show(piece)
            elif self._output and self._output.jsonl and (event := _as_event(piece)):
                write(json.dumps(event) + "\n")

    def _close(self, **ending: object) -> None:
        self._push("", is_last=True)
        request, ids = self._request, [token.id for token in self.tokens]
        self.fields = self._transcript.fields()
        self.fields |= {"tokens": ids, "prompt_tokens": request.prompt, "seed": request.sampling.seed} | ending
        if request.template_date:
            self.fields["template_date"] = request.template_date
        if request.schema is not None:
            self._check_answer(request.schema, ending["stop_reason"])
        if not self._screen:
            self.fields["provenance"] = self._provenance()
        if request.logprobs is not None:
            self.fields["logprobs"] = [logprobs_entry(token.id, token.logprobs, self._piece) for token in self.tokens]
        if self._settings:
            self.fields["settings"] = self._settings
        if self._screen:
            self._screen.close()
        elif self._output:
            write(json.dumps(({"type": "summary"} if self._output.jsonl else {}) | self.fields) + "\n")

    def figures(self, stats: Stats) -> list[str]:
        """On the prompt, on the reply and on the drafts."""
        read, decoded = self.prompt.tokens_read - stats.reused_tokens, len(self.tokens) - stats.resumed_tokens - 1
        reused = f" and {stats.reused_tokens} reused" if stats.reused_tokens else ""
        share = stats.accepted / max(stats.drafted, 1)
        return [
            f"{read} prompt token{'s' * (read != 1)}{_speed(read, stats.prompt_seconds)}{reused}",
            f"{len(self.tokens)} generated{_speed(decoded, stats.generate_seconds)}",
            f"{stats.accepted} of {stats.drafted} drafts accepted ({share:.0%})" if stats.drafted else "no drafts",
        ]

    def summary(self, finished: Finished) -> str:
        request = self._request
        date = [f"date {request.template_date}"] if request.template_date else []
        return " | ".join(
            [*self.figures(finished.stats), f"seed {request.sampling.seed}", *date, ENDINGS[finished.reason]]
        )

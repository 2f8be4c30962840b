"""Prints a generation: the text or a JSON object on stdout, and a summary line on stderr."""

import dataclasses
import json
import sys
from collections.abc import Iterable

from cli.messages import defused, describe, say, write
from gguf_loader.progress import progress_bar
from runtime.errors import RunFailure
from runtime.generation.events import Event, Finished, PromptProgress, StopReason, Token
from runtime.generation.request import Request

_ENDINGS: dict[StopReason, str] = {
    "eos": "the model ended its reply",
    "length": "-n was reached",
    "stop": "a stop string appeared",
    "context": "the context is full; raise -c to go further",
    "interrupt": "interrupted",
}


class Reply:
    def __init__(self, request: Request, as_json: bool) -> None:
        self._request, self._as_json, self._on_terminal = request, as_json, sys.stdout.isatty()
        self.tokens: list[int] = []
        self._text: list[str] = []
        self._prompt_read = 0

    def print(self, events: Iterable[Event]) -> StopReason:
        try:
            finished = self._stream(events)
        except RunFailure as error:
            self._close(stop_reason=None, error=describe(error))
            raise
        self._close(stop_reason=finished.reason, stats=dataclasses.asdict(finished.stats))
        say(self._summary(finished))
        return finished.reason

    def _stream(self, events: Iterable[Event]) -> Finished:
        with progress_bar("reading the prompt", len(self._request.prompt), "token") as bar:
            for event in events:
                if isinstance(event, PromptProgress):
                    bar.update(event.tokens_read - self._prompt_read)
                    self._prompt_read = event.tokens_read
                    continue
                bar.close()
                if isinstance(event, Token):
                    self.tokens.append(event.id)
                self._text.append(event.text)
                if not self._as_json:
                    write(defused(event.text) if self._on_terminal else event.text)
        assert isinstance(event, Finished)
        return event

    def _close(self, **ending: object) -> None:
        text, request = "".join(self._text), self._request
        if self._as_json:
            reply = {"text": text, "reasoning": "", "tool_calls": [], "raw_text": text, "tool_call_errors": []}
            ids = {"tokens": self.tokens, "prompt_tokens": request.prompt, "seed": request.sampling.seed}
            write(json.dumps(reply | ids | ending) + "\n")
        elif self._on_terminal and text and not text.endswith("\n"):
            write("\n")

    def _summary(self, finished: Finished) -> str:
        stats = finished.stats

        def speed(tokens: int, seconds: float) -> str:
            return f" at {tokens / seconds:.1f}/s" if tokens > 0 and seconds else ""

        parts = [
            f"{self._prompt_read} prompt tokens{speed(self._prompt_read, stats.prompt_seconds)}",
            f"{len(self.tokens)} generated{speed(len(self.tokens) - 1, stats.generate_seconds)}",
            f"{stats.accepted} of {stats.drafted} drafts accepted ({stats.accepted / stats.drafted:.0%})"
            if stats.drafted
            else "no drafts",
            f"seed {self._request.sampling.seed}",
            f"{finished.reason}: {_ENDINGS[finished.reason]}",
        ]
        return " | ".join(parts)

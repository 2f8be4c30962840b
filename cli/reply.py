"""Prints a generation: the text or a JSON object on stdout, and a summary line on stderr."""

import dataclasses
import json
from collections.abc import Iterable

from cli.messages import describe, say, write
from cli.screen import Screen
from gguf_loader.progress import progress_bar
from runtime.chat.transcript import Reading, Transcript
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
    def __init__(self, request: Request, reading: Reading, as_json: bool) -> None:
        self._request, self._transcript, self._screen = request, Transcript(reading), None if as_json else Screen()
        self.tokens: list[int] = []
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
                self._take(event.text)
        assert isinstance(event, Finished)
        return event

    def _take(self, text: str, is_last: bool = False) -> None:
        for piece in self._transcript.push(text, is_last):
            if self._screen:
                self._screen.show(piece)

    def _close(self, **ending: object) -> None:
        self._take("", is_last=True)
        if self._screen:
            self._screen.close()
        else:
            ids = {"tokens": self.tokens, "prompt_tokens": self._request.prompt, "seed": self._request.sampling.seed}
            write(json.dumps(self._transcript.fields() | ids | ending) + "\n")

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

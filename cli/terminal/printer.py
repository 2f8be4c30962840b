"""Prints a reply as it is generated: as text, as one JSON object or as JSON Lines."""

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
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.generation.events import Event, Finished, Note, Stats, StopReason
from longdraft.runtime.requests.collector import ReplyCollector

ENDINGS: dict[StopReason, str] = {
    "eos": "the model ended its reply",
    "length": "-n was reached",
    "stop": "a stop string appeared",
    "context": "the context is full; raise -c to go further, or use --context-shift",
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


class ReplyPrinter:
    def __init__(
        self,
        collector: ReplyCollector,
        output: OutputFlags,
        settings: dict[str, Any],
        screen: Callable[[Callable[[], None]], Screen] = Screen,
    ) -> None:
        """`settings` is a field of the JSON, unless it is empty."""
        self.collector = collector
        self._output = output
        self._settings = settings
        self._progress = ReplyProgress()
        self._screen = None if output.json or output.jsonl else screen(self._progress.close)

    def take(self, events: Iterable[Event]) -> Finished:
        collector = self.collector
        try:
            self._stream(events)
        except KeyboardInterrupt:
            if not collector.prompt.total:
                raise
            if not collector.finished:  # The worker was not waited for, so its figures are lost.
                self._show(collector.take(Finished("interrupt", "", Stats(""))))
        except BrokenPipeError:
            raise
        except (RunFailure, OSError) as error:
            self._show(collector.flush())
            self._close(error)
            raise
        self._close()
        assert collector.finished
        if collector.schema_fault and collector.finished.reason != "interrupt":
            note(collector.schema_fault)
        return collector.finished

    def _stream(self, events: Iterable[Event]) -> None:
        is_json_hidden = self._output.json or not shares_a_stream()
        with closing(self._progress):
            for event in events:
                self._progress.show(event, self._screen.hides_text if self._screen else is_json_hidden)
                if isinstance(event, Note):
                    if self._screen:
                        self._screen.make_room()
                    note(event.text)
                self._show(self.collector.take(event))

    def _show(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            is_thought = isinstance(piece, Text) and piece.kind == "thought"
            if is_thought and self.collector.parsing.format == "deepseek-legacy":
                continue  # the answer has it too
            if self._screen:
                self._screen.show(piece)
            elif self._output.jsonl and (event := _as_event(piece)):
                write(json.dumps(event) + "\n")

    def _close(self, error: Exception | None = None) -> None:
        if self._screen:
            self._screen.close()
            return
        fields = self.collector.fields(error) | ({"settings": self._settings} if self._settings else {})
        write(json.dumps(({"type": "summary"} if self._output.jsonl else {}) | fields) + "\n")

    def figures(self, stats: Stats) -> list[str]:
        """On the prompt, on the reply and on the drafts."""
        read, count = self.collector.prompt.tokens_read - stats.reused_tokens, len(self.collector.tokens)
        reused = f" and {stats.reused_tokens} reused" if stats.reused_tokens else ""
        share = stats.accepted / max(stats.drafted, 1)
        return [
            f"{read} prompt token{'s' * (read != 1)}{_speed(read, stats.prompt_seconds)}{reused}",
            f"{count} generated{_speed(count - stats.resumed_tokens - 1, stats.generate_seconds)}",
            f"{stats.accepted} of {stats.drafted} drafts accepted ({share:.0%})" if stats.drafted else "no drafts",
        ]

    def summary(self, finished: Finished) -> str:
        request = self.collector.request
        date = [f"date {request.template_date}"] if request.template_date else []
        figures = self.figures(finished.stats)
        if (rate := finished.stats.expert_cache_hit_rate) is not None:
            figures.append(f"{rate:.0%} of experts found in the GPU's cache")
        return " | ".join([*figures, f"seed {request.seed}", *date, ENDINGS[finished.reason]])

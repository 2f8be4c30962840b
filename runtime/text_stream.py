"""Turns token bytes into text that is safe to print: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped: str | None = None  # the stop string that has appeared
        self.dropped = ""  # that string, and what followed it

    def push(self, piece: bytes) -> str:
        text = self._held + self._decoder.decode(piece)
        if not self._stops:
            return text
        found = [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]
        if found:
            end, self.stopped = min(found)
            self.dropped = text[end:]
            return text[:end]
        starts = range(len(text))
        safe = next((i for i in starts if any(stop.startswith(text[i:]) for stop in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)

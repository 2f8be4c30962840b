"""A position in text that is still arriving, for parsers that are written as generators."""

from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")

# It yields whenever it needs more text, and returns what it has read.
Reading = Generator[None, None, T]


class Cursor:
    """Its methods raise ValueError if the text is not what they expect."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.is_complete = False

    def wait(self) -> Reading[None]:
        if self.is_complete:
            self.position = len(self.text)
            raise ValueError("the reply ends inside it")
        yield

    def peek(self) -> Reading[str]:
        while self.position >= len(self.text):
            yield from self.wait()
        return self.text[self.position]

    def take(self, count: int = 1) -> Reading[str]:
        while self.position + count > len(self.text):
            yield from self.wait()
        self.position += count
        return self.text[self.position - count : self.position]

    def skip_space(self) -> Reading[None]:
        while (yield from self.peek()).isspace():
            self.position += 1

    def take_until(self, stops: str, limit: int) -> Reading[str]:
        start = self.position
        while (yield from self.peek()) not in stops:
            self.position += 1
            if self.position - start > limit:
                raise ValueError(f"{self.text[start : start + 40]!r} goes on for too long")
        return self.text[start : self.position]

    def end_of(self, markup: str, start: int) -> Reading[int | None]:
        """Where the markup ends, if it stands at `start`. There may be any white space before each of its words."""
        for word in markup.split():
            while True:
                while self.text[start : start + 1].isspace():
                    start += 1
                found = self.text[start : start + len(word)]
                if found == word:
                    break
                if self.is_complete or not word.startswith(found):
                    return None
                yield
            start += len(word)
        return start

    def accept(self, markup: str) -> Reading[bool]:
        end = yield from self.end_of(markup, self.position)
        if end is not None:
            self.position = end
        return end is not None

    def expect(self, markup: str) -> Reading[None]:
        if not (yield from self.accept(markup)):
            raise ValueError(f"{markup.strip()} is missing")

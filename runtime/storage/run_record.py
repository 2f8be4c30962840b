"""What the lines of a run file say. Reading one takes no lock, so it also works while the run goes on."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.generation.events import Finished, Token
from longdraft.runtime.request import Segment
from longdraft.runtime.storage.files import parsed, read_lines
from longdraft.runtime.storage.run_header import FORMAT, VERSION, Header, validated
from longdraft.runtime.storage.run_lines import Line, pieces_in, tokens_in, unseal


def is_run_file(path: Path) -> bool:
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file:
                return f'"format": "{FORMAT}"'.encode() in file.read(100)
    return False


class RunRecord:
    """Each line of tokens says where they belong, so a line that a power cut spoils costs only the time to redo it."""

    def __init__(self, path: Path, header: Header, needs_checks: bool = True) -> None:
        self.path = path
        self.header = header
        self.tokens: list[Token] = []  # up to the first damaged line. They have no text.
        self.pieces: dict[int, bytes] = {}  # by token id
        self.ending: Finished | None = None  # if a process stopped after the last token
        self.damage: str | None = None  # a note, if a line is damaged
        self.claimed_length = 0  # of the reply, by any sound line
        self.bytes_read = 0
        self._needs_checks = needs_checks
        self._line_number = 1
        self._left_out: dict[int, list[Token]] = {}  # by the first one's index: of damaged lines, and of later ones

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.of(path, read_lines(path))

    @classmethod
    def of(cls, path: Path, lines: Iterable[bytes]) -> Self:
        lines, skipped = iter(lines), b""
        while (first_line := next(lines, b"")).isspace():
            skipped += first_line
        first = parsed(first_line)
        if not isinstance(first, dict) or first.get("format") != FORMAT:
            raise BadInput(f"{path} is not a run file, or its first line is damaged. Make one with --save.")
        if first.get("version") not in range(1, VERSION + 1):
            raise BadInput(f"{path} has format version {first.get('version')}. Use the longdraft that made it.")
        needs_checks = "check" in first or "release" in first  # damage can hide one of these names
        if not unseal(first, needs_checks):
            raise BadInput(
                f"The first line of {path} is damaged: it does not match its checksum. "
                'If you have edited it on purpose, set its "check" to null.'
            )
        record = cls(path, _header(path, first), needs_checks)
        record.bytes_read = len(skipped + first_line)
        record._take_lines(lines)
        return record

    @property
    def ids(self) -> list[int]:
        return [token.id for token in self.tokens]

    def read_more(self) -> None:
        """Take the lines that have been added since the last reading."""
        self._take_lines(read_lines(self.path, self.bytes_read))

    def covers(self, max_tokens: int | None) -> bool:
        """Whether the file has all the tokens that this limit allows. A resume then only shows them."""
        return max_tokens is not None and 0 <= max_tokens <= len(self.tokens)

    def tokens_despite_damage(self) -> list[Token]:
        """Also those of lines that fail their checksum, for as long as they can be read."""
        tokens = list(self.tokens)
        while more := self._left_out.get(len(tokens)):
            tokens += more
        return tokens

    def _take_lines(self, lines: Iterable[bytes]) -> None:
        for text in lines:
            line = parsed(text)
            if line is None and not text.endswith(b"\n"):  # A crash has torn it, or it is still being written.
                return
            self.bytes_read += len(text)
            if not text.isspace():
                self._line_number += 1
                self._take_line(line)

    def _take_line(self, line: Any) -> None:
        is_sound = unseal(line, self._needs_checks)
        if not is_sound and not self.damage:
            self.damage = f"line {self._line_number} of {self.path} is damaged, so it is ignored"
        match line:
            case {"tokens": _}:
                self._take_tokens(line, is_sound)
            case _ if not is_sound:
                pass
            case {"resumed": dict(changes)}:
                self._take_resume(_header(self.path, self.header.stored() | changes))
            case {"max_tokens": int() | None as limit}:
                self.header = replace(self.header, request=replace(self.header.request, max_tokens=limit))
            case {"segment": stored}:
                with suppress(ValueError):
                    self._take_segment(validated(Segment, stored))
            case {"stop_reason": reason, "at": int(at)}:
                self.claimed_length = max(self.claimed_length, at)
                ending = {"reason": reason, "text": "", "stats": line.get("stats", {"backend": ""})}
                with suppress(ValueError):
                    self.ending = validated(Finished, ending) if at == len(self.tokens) else self.ending

    def _take_tokens(self, line: Line, is_sound: bool) -> None:
        tokens = tokens_in(line, needs_logprobs=self.header.request.logprobs is not None)
        if tokens and is_sound:
            self.claimed_length = max(self.claimed_length, tokens[-1].index + 1)
        if tokens and is_sound and tokens[0].index == len(self.tokens):
            self.tokens += tokens
            self.pieces |= pieces_in(line)
            self.ending = None
        elif tokens := tokens or tokens_in(line, needs_logprobs=False):
            self._left_out[tokens[0].index] = tokens
            if is_sound and tokens[0].index == len(self.tokens) and not self.damage:
                self.damage = f"line {self._line_number} of {self.path} has no logprobs, so it is ignored"

    def _take_segment(self, segment: Segment) -> None:
        """Earlier lines for the tokens from its start on belong to a history that the run has left."""
        self.header = replace(self.header, request=self.header.request.with_segment(segment))
        self.ending, self.claimed_length = None, min(self.claimed_length, segment.start)
        self._left_out = {index: tokens for index, tokens in self._left_out.items() if index < segment.start}

    def _take_resume(self, header: Header) -> None:
        if header.provenance.difference(self.header.provenance):
            header = replace(header, foreign_tokens=len(self.tokens))
        self.header = header


def _header(path: Path, stored: Line) -> Header:
    try:
        return validated(Header, stored)
    except ValueError as error:
        raise BadInput(f"{path} has a first line that cannot be used: {error!s:.200}") from error

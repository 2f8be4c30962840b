"""The record of one run: a first line with all that decides its text, and then its tokens as they come."""

import json
import os
import shlex
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.generation.events import Event, Finished, Logprobs, Token
from longdraft.runtime.request import Request
from longdraft.runtime.storage.files import Journal, Lines, is_state_file, parsed

FORMAT, VERSION = "longdraft run", 1


@dataclass(frozen=True)
class RecordedPlacement:
    kinds: list[str]  # of each unit's device
    offloaded: int
    shares: list[int]  # the units on each device that was offered
    experts_on_cpu: list[int]


@dataclass(frozen=True)
class Header:
    model: str  # its identity
    arithmetic: int
    placement: RecordedPlacement
    flags: dict[str, Any]  # on the files, the devices and the speed, by their spelling
    request: Request
    reading: dict[str, Any]  # the reasoning format and the tools
    batch: dict[str, Any] | None = None
    triton: str | None = None  # its version, if a card ran any layer
    stamp: str | None = None  # of the model's files
    release: str | None = None

    def stored(self) -> dict[str, Any]:
        fields = asdict(self)
        fields["request"]["ends"] = sorted(self.request.ends)
        return {"format": FORMAT, "version": VERSION} | fields

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Header":
        """Raises ValueError."""
        from pydantic import TypeAdapter  # slow to import, and only reading a run needs it

        return TypeAdapter(cls).validate_python(record)


def resume_command(path: Path) -> str:
    return shlex.join(["longdraft", "resume", str(path)])


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise BadInput(f"{path} exists already. Go on with `{resume_command(path)}`, or give --save another name.")


def _parsed_logprobs(stored: Any) -> list[Logprobs]:
    try:
        return [Logprobs(float(own), [(int(token), float(value)) for token, value in top]) for own, top in stored]
    except (TypeError, ValueError):
        return []


def _checksum(record: dict[str, Any]) -> str:
    return f"{zlib.crc32(json.dumps(record).encode()):08x}"


def _sealed(record: dict[str, Any]) -> dict[str, Any]:
    return record | {"check": _checksum(record)}


def _unsealed(record: Any, needs_check: bool) -> dict[str, Any] | None:
    """Return None for a damaged line. The lines of earlier releases have no checksum."""
    if not isinstance(record, dict):
        return None
    if "check" not in record:
        return None if needs_check else record
    return record if record.pop("check") in (None, _checksum(record)) else None


class RunFile:
    """Each line of tokens says where they belong, so a line that a power cut spoils costs only the time to redo it."""

    def __init__(self, journal: Lines, header: Header) -> None:
        self._journal = journal
        self.path = journal.path
        self.header = header
        self.tokens: list[int] = []
        self._logprobs: list[Logprobs] = []  # of each token, if the request asks for them
        self.damage: str | None = None  # a note, if a line is damaged
        self._reported = 0  # tokens, by the worker
        self.state_path = self.path.with_name(self.path.name + ".state")

    @classmethod
    def create(cls, path: Path, header: Header, tokens: Sequence[Token] = ()) -> "RunFile":
        refuse_existing(path)
        journal = Journal(path, os.O_CREAT | os.O_EXCL)
        try:
            run = cls.begin(journal, header)
        except OSError:
            path.unlink()
            raise
        if tokens:
            run._add(tokens)
        journal.sync()
        return run

    @classmethod
    def begin(cls, journal: Lines, header: Header) -> "RunFile":
        """The journal is empty."""
        journal.add(_sealed(header.stored()))
        return cls(journal, header)

    @classmethod
    def open(cls, path: Path, is_read_only: bool = False) -> "RunFile":
        journal = Journal(path, is_read_only=is_read_only)
        try:
            return cls.read(journal)
        except BadInput:
            journal.close()
            raise

    @classmethod
    def read(cls, journal: Lines) -> "RunFile":
        path, lines = journal.path, [line for line in journal.lines() if line.strip()]
        first, *later = list(map(parsed, lines)) or [None]
        if not isinstance(first, dict) or first.get("format") != FORMAT:
            raise BadInput(f"{path} is not a run file, or its first line is damaged. Make one with --save.")
        if first.get("version") != VERSION:
            raise BadInput(f"{path} has format version {first.get('version')}. Use the longdraft that made it.")
        has_checks = "check" in first or "release" in first  # damage can hide one of these names
        if not _unsealed(first, has_checks):
            raise BadInput(
                f"The first line of {path} is damaged: it does not match its checksum. "
                'If you have edited it on purpose, set its "check" to null.'
            )
        rest = [_unsealed(record, has_checks) for record in later]
        for record in rest:
            match record:
                case {"resumed": dict(changes)}:
                    first |= changes
                case {"max_tokens": limit} if isinstance(first.get("request"), dict):
                    first["request"]["max_tokens"] = limit
        try:
            run = cls(journal, Header.of(first))
        except ValueError as error:
            raise BadInput(f"{path} has a first line that cannot be used: {error!s:.200}") from error
        for record in rest:
            run._read_tokens(record)
        if not lines[-1].endswith(b"\n"):  # a crash often tears the last line
            rest = rest[:-1]
        if None in rest:
            run.damage = f"line {rest.index(None) + 2} of {path} is damaged, so it is ignored"
        return run

    def covers(self, max_tokens: int | None) -> bool:
        """Whether the file has all the tokens that this limit allows. A resume then only shows them."""
        return max_tokens is not None and 0 <= max_tokens <= len(self.tokens)

    def _read_tokens(self, record: Any) -> None:
        match record:
            case {"at": int(at), "tokens": list(ids)} if at == len(self.tokens) and all(type(x) is int for x in ids):
                if self.header.request.logprobs is not None:
                    logprobs = _parsed_logprobs(record.get("logprobs"))
                    if len(logprobs) != len(ids):  # the line is spoiled
                        return
                    self._logprobs += logprobs
                self.tokens += ids

    def _add(self, tokens: Sequence[Token]) -> None:
        ids = [token.id for token in tokens]
        logprobs = [token.logprobs for token in tokens if token.logprobs]
        line = {"at": len(self.tokens), "tokens": ids}
        self._journal.add(_sealed(line | {"logprobs": logprobs} if logprobs else line))
        self.tokens += ids
        self._logprobs += logprobs

    def go_on(self, header: Header) -> None:
        """Record the settings that now hold. Of the request, only its limit can differ."""
        self._journal.mend()
        before, now = self.header.stored(), header.stored()
        settings = "arithmetic", "triton", "placement", "flags", "stamp", "release"
        if changes := {key: now[key] for key in settings if now[key] != before[key]}:
            self._journal.add(_sealed({"resumed": changes}))
        if header.request.max_tokens != self.header.request.max_tokens:
            self._journal.add(_sealed({"max_tokens": header.request.max_tokens}))
        self.header = header

    def append(self, event: Event) -> Event:
        """Take each event of the whole reply, before anything else sees it."""
        if isinstance(event, Token):
            self._reported = event.index + 1
            if event.index == len(self.tokens):
                self._add([event])
        elif isinstance(event, Finished):
            self._journal.add(_sealed({"stop_reason": event.reason, "at": self._reported}))
        return self.with_logprobs(event)

    def with_logprobs(self, event: Event) -> Event:
        """A replayed token regains its logprobs."""
        if isinstance(event, Token) and self._logprobs:
            return replace(event, logprobs=self._logprobs[event.index])
        return event

    def sync(self) -> None:
        self._journal.sync()

    def drop_state(self) -> None:
        if is_state_file(self.state_path):
            self.state_path.unlink()

    def close(self) -> None:
        self._journal.close()

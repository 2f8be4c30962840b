"""Writes a run file: a first line with all that decides the run's text, and then its tokens as they come."""

import os
import shlex
from collections.abc import Callable, Iterable
from dataclasses import asdict, replace
from pathlib import Path

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.generation.events import Event, Finished, NewSegment, Token
from longdraft.runtime.storage.files import Journal, Lines, as_line, is_state_file, replacing
from longdraft.runtime.storage.run_header import Header
from longdraft.runtime.storage.run_lines import Line, sealed, token_line
from longdraft.runtime.storage.run_record import RunRecord

TokenBytes = Callable[[int], bytes]

# The fields of the first line that a resume can replace.
_MAY_CHANGE = "arithmetic", "triton", "placement", "flags", "stamp", "release", "reported_provenance"


def resume_command(path: Path) -> str:
    return shlex.join(["longdraft", "resume", str(path)])


def refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise BadInput(f"{path} exists already. Go on with `{resume_command(path)}`, or give --save another name.")


def state_path_of(path: Path) -> Path:
    return path.with_name(path.name + ".state")


def _ending_line(finished: Finished, at: int) -> Line:
    return {"stop_reason": finished.reason, "at": at, "stats": asdict(finished.stats)}


class RunFile:
    """One process at a time writes to it."""

    def __init__(self, journal: Lines, record: RunRecord) -> None:
        self.record = record
        self.path = journal.path
        self.state_path = state_path_of(self.path)
        self._journal = journal
        self._reported = 0  # tokens, by the worker

    @classmethod
    def create(cls, path: Path, header: Header, piece: TokenBytes, tokens: Iterable[Token] = ()) -> "RunFile":
        refuse_existing(path)
        journal = Journal(path, os.O_CREAT | os.O_EXCL)
        try:
            run = cls.begin(journal, header)
            for token in tokens:
                run.append(piece, token)
        except OSError:
            path.unlink()
            raise
        journal.sync()
        return run

    @classmethod
    def begin(cls, journal: Lines, header: Header) -> "RunFile":
        """The journal is empty."""
        journal.add(sealed(header.stored()))
        return cls(journal, RunRecord(journal.path, header))

    @classmethod
    def open(cls, path: Path) -> "RunFile":
        journal = Journal(path)
        try:
            return cls.read(journal)
        except BadInput:
            journal.close()
            raise

    @classmethod
    def read(cls, journal: Lines) -> "RunFile":
        return cls(journal, RunRecord.of(journal.path, journal.lines()))

    def go_on(self, header: Header) -> None:
        """Record the settings that now hold. Of the request, only its limit and its last segment can differ."""
        self._journal.mend()
        earlier = self.record.header
        before, now = earlier.stored(), header.stored()
        if changes := {key: now[key] for key in _MAY_CHANGE if now[key] != before[key]}:
            self._add({"resumed": changes})
        if header.request.max_tokens != earlier.request.max_tokens:
            self._add({"max_tokens": header.request.max_tokens})
        if header.request.later_segments != earlier.request.later_segments:
            self._add({"segment": asdict(header.request.segments[-1])})
        self.record.header = header

    def append(self, piece: TokenBytes, event: Event) -> None:
        """Take each event of the whole reply, before anything else sees it."""
        if isinstance(event, Token):
            self._reported = event.index + 1
            if event.index == len(self.record.tokens):
                self._add_token(event, piece)
        elif isinstance(event, NewSegment):
            self._add({"segment": asdict(event.segment)})
        elif isinstance(event, Finished):
            self._add(_ending_line(event, self._reported))

    def replace_tokens(self, tokens: list[Token], logprobs: int, piece: TokenBytes) -> None:
        """Write the file anew, with the same tokens and their logprobs. Nothing can be appended afterwards."""
        header, ending = self.record.header, self.record.ending
        lines = [replace(header, request=replace(header.request, logprobs=logprobs)).stored()]
        lines += [token_line(token, piece) for token in tokens]
        if ending:
            lines.append(_ending_line(ending, len(tokens)))
        with replacing(self.path.resolve()) as file:
            file.writelines(as_line(sealed(line)) for line in lines)

    def sync(self) -> None:
        self._journal.sync()

    def drop_state(self) -> None:
        if is_state_file(self.state_path):
            self.state_path.unlink()

    def close(self) -> None:
        self._journal.close()

    def _add_token(self, token: Token, piece: TokenBytes) -> None:
        self._add(token_line(token, piece))
        self.record.tokens.append(token)

    def _add(self, line: Line) -> None:
        self._journal.add(sealed(line))

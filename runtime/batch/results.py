"""The output of a batch: a record for each item, which also says what it was made from."""

import json
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.batch.disk_map import DiskMap
from longdraft.runtime.generation.events import Logprobs, Token
from longdraft.runtime.storage.files import Journal, as_line, parsed, replacing

VERSION = 1
_START = b'{"id": '

Record = dict[str, Any]


def key_of(item_id: object, sweep: dict[str, Any] | None = None) -> str:
    return f"{json.dumps(item_id)} with {json.dumps(sweep, sort_keys=True)}" if sweep else json.dumps(item_id)


class EarlierReply(NamedTuple):
    """A sample of a finished result, as `--extend` needs it."""

    prompt: list[int]
    tokens: list[Token]
    was_cut_off: bool  # by -n

    @classmethod
    def of(cls, reply: Record) -> "EarlierReply":
        forced, logprobs = set(reply.get("forced", ())), list(map(_logprobs, reply.get("logprobs", ())))
        tokens = [
            Token(index, token, "", logprobs[index] if logprobs else None, index in forced)
            for index, token in enumerate(reply["tokens"])
        ]
        return cls(reply["prompt_tokens"], tokens, reply["stop_reason"] == "length")


def _logprobs(entry: Record) -> Logprobs:
    return Logprobs(entry["logprob"], [(each["id"], each["logprob"]) for each in entry["top"]])


def samples_of(record: Record) -> list[Record]:
    """One of OpenAI's results has no token ids, and so gives none."""
    return [] if _is_openai(record) else record.get("samples") or [record]


class Done(NamedTuple):
    """All that a rerun needs of a finished item. Its text and its ids stay on the disk."""

    origin: dict[str, Any]
    filled_context: int | None  # its length in tokens, if a full context cut it off

    @classmethod
    def of(cls, record: Record) -> "Done":
        if _is_openai(record):
            return cls(record["batch"], record["batch"].get("filled_context"))
        return cls(record["batch"], filled_context(samples_of(record)))


def filled_context(replies: list[Record]) -> int | None:
    """The length of a reply that a full context cut off, with its prompt, if there is one."""
    cut_off = [reply for reply in replies if reply.get("stop_reason") == "context"]
    return min((len(reply["prompt_tokens"]) + len(reply["tokens"]) for reply in cut_off), default=None)


def _is_openai(record: Record) -> bool:
    return "custom_id" in record and "response" in record


def record_key(record: Record) -> str:
    return key_of(record["custom_id" if _is_openai(record) else "id"], record.get("sweep"))


def _is_error(record: Record) -> bool:
    return record.get("error") is not None


def _is_torn(line: bytes) -> bool:
    """Whether a line is the start of a record that a crash cut off. A power cut can leave zeros after it."""
    start = line.rstrip(b"\0")[: len(_START)]
    return not line.endswith(b"\n") and _START.startswith(start)


class Results:
    """An extended result is added before the old one is removed, so a crash loses neither. The later one counts."""

    def __init__(self, path: Path, may_extend: bool = False) -> None:
        self.path, self._journal = path, Journal(path, os.O_CREAT)
        self._done = DiskMap()  # of the earlier runs, by the item's key
        self._samples = DiskMap()  # likewise, if they may be extended
        self._has_errors = self._has_outdated = False
        for record in self._records():
            if _is_error(record):
                self._has_errors = True
                continue
            key = record_key(record)
            self._has_outdated |= self.done(key) is not None
            self._done[key] = Done.of(record)
            if may_extend:
                self._samples[key] = samples_of(record)

    @property
    def has_earlier_results(self) -> bool:
        return bool(self._done)

    def done(self, key: str) -> Done | None:
        found = self._done.get(key)
        return Done(*found) if found else None

    def earlier_replies(self, key: str) -> tuple[EarlierReply, ...]:
        """There are none unless the results were opened with `may_extend`."""
        try:
            return tuple(map(EarlierReply.of, self._samples.get(key) or ()))
        except (KeyError, TypeError, IndexError):
            raise BadInput(f"The result of id {key:.80} in {self.path} lacks its tokens. Delete its line.") from None

    def answers(self) -> Iterator[Record]:
        return (record for record in self._records() if not _is_error(record))

    def origins(self) -> Iterator[dict[str, Any]]:
        return (Done(*each).origin for each in self._done.values())

    def _records(self) -> Iterator[Record]:
        for number, line in enumerate(self._journal.lines(), 1):
            match parsed(line):
                case {"id": _, "batch": {"version": 1, "seed": int(), "model": str()}} as record:
                    yield record
                case {"batch": {"version": int(version)}} if version > VERSION:
                    raise BadInput(f"{self.path} has format version {version}. Use the longdraft that made it.")
                case None if _is_torn(line):
                    pass
                case _ if line.strip():
                    raise BadInput(
                        f"Line {number} of {self.path} is not a batch result. Give -o another file, or mend it."
                    )

    def reopen(self, redone: set[str]) -> None:
        """Drop a torn last line, the errors, and the results that are about to be replaced."""
        if self._has_errors or self._has_outdated or redone:
            self._rewrite(redone, keeps_errors=False)
        else:
            self._journal.mend()

    def drop_outdated(self) -> None:
        """Drop the results that have been extended."""
        if self._has_outdated:
            self._rewrite(set(), keeps_errors=True)

    def _rewrite(self, dropped: set[str], keeps_errors: bool) -> None:
        with closing(DiskMap()) as latest, replacing(self.path.resolve()) as file:
            for number, record in enumerate(self._records()):
                if not _is_error(record) and record_key(record) not in dropped:
                    latest[record_key(record)] = number
            for number, record in enumerate(self._records()):
                if keeps_errors if _is_error(record) else latest.get(record_key(record)) == number:
                    file.write(as_line(record))
        replaced, self._journal = self._journal, Journal(self.path)
        replaced.close()
        self._has_outdated = False

    def add(self, record: Record) -> None:
        """The record outlasts this process at once, and a power cut after the next `sync`."""
        self._journal.add(record)
        self._has_outdated |= bool(self._samples) and self.done(record_key(record)) is not None

    def sync(self) -> None:
        self._journal.sync()

    def close(self) -> None:
        self._done.close()
        self._samples.close()
        self._journal.close()

"""The output of a batch: a record for each item, which also says what it was made from."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.batch.disk_map import DiskMap
from longdraft.runtime.storage.files import Journal, as_line, parsed, replacing

VERSION = 1
_START = b'{"id": '

Record = dict[str, Any]


def key_of(item_id: object) -> str:
    return json.dumps(item_id)


class Done(NamedTuple):
    """All that a rerun needs of a finished item. Its text and its ids stay on the disk."""

    origin: dict[str, Any]
    filled_context: int | None  # its length in tokens, if a full context cut it off

    @classmethod
    def of(cls, record: Record) -> "Done":
        if _is_openai(record):
            return cls(record["batch"], record["batch"].get("filled_context"))
        return cls(record["batch"], filled_context(record.get("samples") or [record]))


def filled_context(replies: list[Record]) -> int | None:
    """The length of a reply that a full context cut off, with its prompt, if there is one."""
    cut_off = [reply for reply in replies if reply.get("stop_reason") == "context"]
    return min((len(reply["prompt_tokens"]) + len(reply["tokens"]) for reply in cut_off), default=None)


def _is_openai(record: Record) -> bool:
    return "custom_id" in record and "response" in record


def _key(record: Record) -> str:
    return key_of(record["custom_id" if _is_openai(record) else "id"])


def _is_error(record: Record) -> bool:
    return record.get("error") is not None


def _is_torn(line: bytes) -> bool:
    """Whether a line is the start of a record that a crash cut off. A power cut can leave zeros after it."""
    start = line.rstrip(b"\0")[: len(_START)]
    return not line.endswith(b"\n") and _START.startswith(start)


class Results:
    def __init__(self, path: Path) -> None:
        self.path, self._journal = path, Journal(path, os.O_CREAT)
        self._done = DiskMap()  # of the earlier runs, by the item's key
        self._has_errors = False
        for record in self._records():
            if _is_error(record):
                self._has_errors = True
            else:
                self._done[_key(record)] = Done.of(record)

    @property
    def has_earlier_results(self) -> bool:
        return bool(self._done)

    def done(self, key: str) -> Done | None:
        found = self._done.get(key)
        return Done(*found) if found else None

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
        if not self._has_errors and not redone:
            self._journal.mend()
            return
        with replacing(self.path.resolve()) as file:
            for record in self._records():
                if not _is_error(record) and _key(record) not in redone:
                    file.write(as_line(record))
        replaced, self._journal = self._journal, Journal(self.path)
        replaced.close()

    def add(self, record: Record) -> None:
        """The record outlasts this process at once, and a power cut after the next `sync`."""
        self._journal.add(record)

    def sync(self) -> None:
        self._journal.sync()

    def close(self) -> None:
        self._done.close()
        self._journal.close()

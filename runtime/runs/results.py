"""The output of a batch: a record for each item, which also says what it was made from."""

import json
import os
from pathlib import Path
from typing import Any

from gguf_loader.errors import BadInput
from runtime.runs.files import Journal, as_line, parsed, replacing

VERSION = 1
_START = b'{"id": '

Record = dict[str, Any]


def key_of(item_id: object) -> str:
    return json.dumps(item_id)


class Results:
    def __init__(self, path: Path) -> None:
        self.path, self._journal = path, Journal(path, os.O_CREAT)
        *whole, last = self._journal.lines()
        torn = parsed(last) is None and last.rstrip(b"\0")[: len(_START)] == _START[: len(last.rstrip(b"\0"))]
        self.records: list[Record] = []
        for number, line in enumerate(whole if torn else [*whole, last], 1):
            match parsed(line):
                case {"id": _, "batch": {"version": 1, "seed": int(), "model": str()}} as record:
                    self.records.append(record)
                case {"batch": {"version": int(version)}} if version > VERSION:
                    raise BadInput(f"{path} has format version {version}. Use the longdraft that made it.")
                case _ if line.strip():
                    raise BadInput(f"Line {number} of {path} is not a batch result. Give -o another file, or mend it.")
        self.done = {key_of(record["id"]): record for record in self.records if "error" not in record}

    def reopen(self, redone: set[str]) -> None:
        """Drop a torn last line, the errors, and the results that are about to be replaced."""
        kept = [record for record in self.records if "error" not in record and key_of(record["id"]) not in redone]
        if len(kept) == len(self.records):
            self._journal.mend()
            return
        with replacing(self.path.resolve()) as file:
            file.writelines(map(as_line, kept))
        replaced, self._journal = self._journal, Journal(self.path)
        replaced.close()

    def add(self, record: Record) -> None:
        self._journal.add(record, sync=True)

    def close(self) -> None:
        self._journal.close()

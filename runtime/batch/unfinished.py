"""The run files of a batch's items that were begun and not finished. They lie in a folder beside the output."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.batch.items import Item, digest
from longdraft.runtime.batch.ray.forwarding import NewLines
from longdraft.runtime.storage.files import Journal
from longdraft.runtime.storage.run_file import RunFile

_NAME = re.compile(r"item-[0-9a-f]+(?:-([0-9]{1,3}))?\.run")  # with the sample's number, unless that is 0


class Unfinished:
    def __init__(self, output: Path) -> None:
        self.folder = output.with_name(output.name + ".runs")
        self.origins: dict[str, dict[str, Any]] = {}  # by the item's key
        self._samples: dict[str, int] = {}  # how many of each item's samples may have a run file
        self._unsynced = set[Path]()
        for path in self.folder.glob("item-*.run"):
            if not (name := _NAME.fullmatch(path.name)):
                continue
            try:
                with contextlib.closing(RunFile.open(path)) as run:
                    origin = run.record.header.batch or {}
            except BadInput:
                if path.read_bytes().count(b"\n") > 1:
                    raise
                path.unlink()  # the process stopped within the first line, so it holds no token
            else:
                if key := origin.get("key"):
                    self.origins[key] = origin
                    self._samples[key] = max(self._samples.get(key, 0), int(name[1] or 0) + 1)

    def journal(self, item: Item, sample: int) -> Journal:
        """Each sample of an item has a run file, which stays until the item's result is written."""
        self.folder.mkdir(0o700, exist_ok=True)
        self._samples[item.key] = max(self._samples.get(item.key, 0), sample + 1)
        return Journal(self._path(item.key, sample), os.O_CREAT)

    def lines_of(self, item: Item) -> dict[int, list[bytes]]:
        """Of each sample that was begun, for a Ray replica."""
        saved = {}
        for sample in range(self._samples.get(item.key, 0)):
            with contextlib.closing(self.journal(item, sample)) as journal:
                journal.mend()
                saved[sample] = list(journal.lines())
        return saved

    def add(self, item: Item, new: NewLines) -> None:
        """Write what a Ray replica has added."""
        with contextlib.closing(self.journal(item, new.sample)) as journal:
            if new.starts_over:
                journal.clear()
            for record in new.records:
                journal.add(record)
            self._unsynced.add(journal.path)

    def sync(self) -> None:
        """Put what `add` has written on the disk."""
        while self._unsynced:
            with contextlib.suppress(FileNotFoundError), self._unsynced.pop().open("rb") as file:
                os.fsync(file.fileno())

    def drop(self, key: str) -> None:
        self.origins.pop(key, None)
        for sample in range(self._samples.pop(key, 0)):
            path = self._path(key, sample)
            for each in (path.with_name(path.name + ".state"), path):
                each.unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # unless it holds other items
            self.folder.rmdir()

    def _path(self, key: str, sample: int) -> Path:
        return self.folder / (f"item-{digest(key)}-{sample}.run" if sample else f"item-{digest(key)}.run")

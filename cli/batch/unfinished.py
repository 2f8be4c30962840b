"""The run files of a batch's items that were begun and not finished. They lie in a folder beside the output."""

import contextlib
from pathlib import Path
from typing import Any

from cli.batch.items import digest
from gguf_loader.errors import BadInput
from runtime.runs.run_file import RunFile


class Unfinished:
    def __init__(self, output: Path) -> None:
        self.folder = output.with_name(output.name + ".runs")
        self.origins: dict[str, dict[str, Any]] = {}  # by the item's key
        for path in self.folder.glob("item-*.run"):
            try:
                with contextlib.closing(RunFile.open(path)) as run:
                    origin = run.header.batch or {}
            except BadInput:
                if path.read_bytes().count(b"\n") > 1:
                    raise
                path.unlink()  # the process stopped within the first line, so it holds no token
            else:
                self.origins |= {origin["key"]: origin} if "key" in origin else {}

    def path(self, key: str, sample: int) -> Path:
        """Each sample of an item has a run file, which stays until the item's result is written."""
        self.folder.mkdir(0o700, exist_ok=True)
        return self.folder / (f"item-{digest(key)}-{sample}.run" if sample else f"item-{digest(key)}.run")

    def drop(self, key: str) -> None:
        self.origins.pop(key, None)
        for path in sorted(self.folder.glob(f"item-{digest(key)}*.run*"), reverse=True):  # the state before its run
            path.unlink()
        with contextlib.suppress(OSError):  # unless it holds other items
            self.folder.rmdir()

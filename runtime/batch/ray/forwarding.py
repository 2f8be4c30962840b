"""A replica's run files. They lie in its memory, and the driver adds their new lines to the files on its own disk."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from longdraft.runtime.batch.items import Item, ItemNumber
from longdraft.runtime.storage.files import as_line

_QUICK_SECONDS = 1  # an item that finishes within this time costs the driver no file


class NewLines(NamedTuple):
    number: ItemNumber
    sample: int
    records: list[Any]
    starts_over: bool  # whether they replace the file's lines


class _Forwarded:
    def __init__(self, name: str, saved: list[bytes]) -> None:
        self.path = Path(name)  # only messages use it
        self.added: list[Any] = []
        self.was_cleared = False
        self._saved = saved

    def lines(self) -> Iterator[bytes]:
        yield from self._saved
        yield from map(as_line, self.added)

    def add(self, record: Any) -> None:
        self.added.append(record)

    def clear(self) -> None:
        self._saved, self.added, self.was_cleared = [], [], True

    def mend(self) -> None:
        """The driver has done so."""

    def sync(self) -> None:
        """The driver does so."""

    def close(self) -> None:
        """There is no file."""


class Forwarding:
    def __init__(self) -> None:
        self._saved: dict[ItemNumber, dict[int, list[bytes]]] = {}  # by the item's number, and then by sample
        self._journals: dict[ItemNumber, dict[int, _Forwarded]] = {}  # likewise
        self._begun: dict[ItemNumber, float] = {}  # when each item was

    def receive(self, item: Item, saved: dict[int, list[bytes]]) -> None:
        """`saved` has the lines of each sample that was begun before."""
        self._saved[item.number] = saved

    def journal(self, item: Item, sample: int) -> _Forwarded:
        journal = _Forwarded(f"the run file of id {item.key:.80}", self._saved[item.number].pop(sample, []))
        self._journals.setdefault(item.number, {})[sample] = journal
        self._begun.setdefault(item.number, time.monotonic())
        return journal

    def finish(self, item: Item, may_go_on: bool) -> list[NewLines]:
        """Forget the item. Its last lines are wanted only if a later run `may_go_on` with it."""
        last = self._take(item.number) if may_go_on else []
        for each in (self._saved, self._journals, self._begun):
            each.pop(item.number, None)
        return last

    def take_due(self) -> list[NewLines]:
        due = [number for number, begun in self._begun.items() if time.monotonic() - begun > _QUICK_SECONDS]
        return [lines for number in due for lines in self._take(number)]

    def _take(self, number: ItemNumber) -> list[NewLines]:
        taken = []
        for sample, journal in self._journals.get(number, {}).items():
            if journal.added:
                taken.append(NewLines(number, sample, journal.added, journal.was_cleared))
                journal.added, journal.was_cleared = [], False
        return taken

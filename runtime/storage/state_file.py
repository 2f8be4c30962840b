"""A sequence's state on disk: a zip file, whose checksums show any damage. It can always be made again."""

from __future__ import annotations

import json
import zipfile
import zlib
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from longdraft.runtime.backends.sizes import PAGE, ceil_div
from longdraft.runtime.kv_cache.sequence import Sequence
from longdraft.runtime.kv_cache.state_pool import StatePool
from longdraft.runtime.models.heads.draft_head import DraftHead
from longdraft.runtime.planning.plan import Plan
from longdraft.runtime.request import shared_length
from longdraft.runtime.storage.files import STATE_INDEX, is_state_file, replacing
from longdraft.runtime.storage.provenance import Provenance

_LAYOUT = 3  # rises when a back end's caches or rings change their order, or the key its form
_MOST_SNAPSHOTS = 8  # in a file
_PIECE_PAGES = 16
_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, ValueError, NotImplementedError, RuntimeError


class Unusable(Exception):
    """The message says why, to follow the file's name."""


class _Mark(NamedTuple):
    """A snapshot in a file. It serves any length from `state_at` to `length`."""

    number: int
    state_at: int
    length: int
    end: int


def _in_pieces(pages: list[int]) -> list[list[int]]:
    """Few pieces mean few round trips to another host, and short ones take little memory."""
    return [pages[start : start + _PIECE_PAGES] for start in range(0, len(pages), _PIECE_PAGES)]


class StateFiles:
    """Each tensor that has pages is one member, with the sequence's pages in order. So is each tensor of a snapshot."""

    def __init__(self, plan: Plan, pool: StatePool, stamps: list[str]) -> None:
        """`stamps` are those of the model's files, since their identity misses an edit to a few rows."""
        self._stamps = stamps
        self.writers = plan.target.settings.slots  # the most requests that share the time for writing
        self._plan = plan
        self._pool = pool

    @cached_property
    def key(self) -> dict[str, Any]:
        """What must be the same for the numbers to be."""
        target, drafter = self._plan.target, self._plan.drafter
        key = {"layout": _LAYOUT, "model": vars(Provenance.of(target)), "stamps": self._stamps}
        if drafter and isinstance(drafter.model, DraftHead):
            key["drafter"] = vars(Provenance.of(drafter))
        return key

    def _check_key(self, stored: dict[str, Any]) -> None:
        """A state that was made with a draft head also serves a run without one."""
        key = self.key
        if stored.get("layout") != _LAYOUT:
            raise Unusable("it was made with another release")
        if other := Provenance(**key["model"]).difference(Provenance(**stored["model"])):
            raise Unusable(f"it was made with another {other}")
        if "drafter" in key and stored.get("drafter") != key["drafter"]:
            raise Unusable("it was made with another drafter")
        if not set(self._stamps) <= set(stored["stamps"]):
            raise Unusable("the model's file has been written to, moved or copied since")

    def reusable(self, tokens: list[int]) -> int:
        return self._pool.find(tokens).length

    def write(self, path: Path, sequence: Sequence) -> None:
        if path.exists() and path.stat().st_size and not is_state_file(path):
            raise Unusable("it is not a state file, and would be lost")
        self._pool.snapshot(sequence)
        store, marks = self._pool.store, self._marks(sequence.tokens)
        pages = sequence.page_numbers[: ceil_div(sequence.length, PAGE)]
        index = {"key": self.key, "tokens": sequence.tokens, "marks": marks}
        with replacing(path, 0o600) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(STATE_INDEX, json.dumps(index))
            for name, tensor in store.saved_pages.items():
                with archive.open(name, "w", force_zip64=True) as member:
                    for piece in _in_pieces(pages):
                        member.write(tensor.read(piece))
            for mark in marks:
                for name, tensor in store.saved_snapshots.items():
                    with archive.open(f"snapshot {mark.number}/{name}", "w", force_zip64=True) as member:
                        member.write(tensor.read([mark.number]))

    def read(self, path: Path, wanted: list[int]) -> int:
        """Give its state to the pool, if it has more of `wanted` than the pool. Return how many tokens it shares."""
        try:
            with zipfile.ZipFile(path) as archive:
                index = json.loads(archive.read(STATE_INDEX))
                self._check_key(index["key"])
                shared = shared_length(index["tokens"], wanted)
                is_ahead = min(shared, len(wanted) - 1) > self.reusable(wanted)
                if is_ahead and self._pool.load(wanted[:shared], partial(self._load_pages, archive)):
                    self._load_snapshots(archive, [_Mark(*mark) for mark in index["marks"]], wanted[:shared])
                return shared
        except _DAMAGE as error:
            raise Unusable(f"it is damaged, or not a state file ({error!s:.80})") from error

    def _marks(self, tokens: list[int]) -> list[_Mark]:
        """Of the snapshots that serve a prefix of the tokens."""
        marks = []
        for snapshot in self._pool.snapshots.kept:
            length = shared_length(snapshot.tokens, tokens)
            if length and length >= snapshot.state_at:
                marks.append(_Mark(snapshot.index, snapshot.state_at, length, snapshot.end))
        return sorted(marks, key=lambda mark: mark.length)[-_MOST_SNAPSHOTS:]

    def _load_pages(self, archive: zipfile.ZipFile, pages: list[int], first: int) -> None:
        for name, tensor in self._pool.store.saved_pages.items():
            with archive.open(name) as member:
                for piece in _in_pieces(pages[:first]):  # From Python 3.12, a seek would turn the checksum off.
                    member.read(len(piece) * tensor.entry_bytes)
                for piece in _in_pieces(pages[first:]):
                    tensor.write(piece, member.read(len(piece) * tensor.entry_bytes))
                while member.read(1 << 20):  # the checksum is checked at the end
                    pass

    def _load_snapshots(self, archive: zipfile.ZipFile, marks: list[_Mark], tokens: list[int]) -> None:
        snapshots = self._pool.snapshots
        usable = sorted((mark for mark in marks if mark.state_at <= len(tokens)), key=lambda mark: -mark.length)
        for mark in reversed(usable[: snapshots.count]):
            stored = {}
            for name, tensor in self._pool.store.saved_snapshots.items():
                stored[name] = archive.read(f"snapshot {mark.number}/{name}")
                if len(stored[name]) != tensor.entry_bytes:
                    raise ValueError(f"a snapshot of {name} has another size")
            snapshot = snapshots.add(tokens[: mark.length], mark.state_at, mark.end)
            for name, tensor in self._pool.store.saved_snapshots.items():
                tensor.write([snapshot.index], stored[name])

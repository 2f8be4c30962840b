"""The prefix cache on disk. It holds pages of the KV cache, and snapshots of recurrent state.

As in vLLM, a page's hash covers its tokens and the hash of the page before it. The first covers the cache salt and all
that decides the logits. A file lies in a folder that is named by the hash before its own, so a folder lists all the
ways in which one prefix has gone on. A file's header has its tokens, and a snapshot's has the positions of `Snapshot`.
"""

import hashlib
import json
import os
from array import array
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from longdraft.runtime.backends.sizes import PAGE, ceil_div
from longdraft.runtime.engine.state_store import SavedTensor
from longdraft.runtime.kv_cache.prefix_files import (
    Header,
    mark_used,
    prefix_folder,
    read_checked,
    read_header,
    remove_damaged,
    writer,
)
from longdraft.runtime.kv_cache.sequence import Sequence
from longdraft.runtime.kv_cache.snapshots import Snapshot
from longdraft.runtime.kv_cache.state_pool import StatePool
from longdraft.runtime.request import shared_length

_FEWEST_LOADED = 32  # tokens. Fewer are not worth a look at the disk.
_MOST_CANDIDATES = 32  # of the files in a folder, the latest
_LEAST_SECONDS = 5  # of prefill, for a text of less than a page to be kept
_LEAST_SPEED_UP = 2  # of loading a file over prefill, for the file to be written


def _hash(before: str, tokens: list[int]) -> str:
    return hashlib.sha256(before.encode() + array("i", tokens).tobytes()).hexdigest()[:32]


def _entry_bytes(tensors: Mapping[str, SavedTensor]) -> int:
    return sum(tensor.entry_bytes for tensor in tensors.values())


def _fill(tensors: Mapping[str, SavedTensor], index: int, data: memoryview) -> None:
    for tensor in tensors.values():
        tensor.write([index], data[: tensor.entry_bytes])
        data = data[tensor.entry_bytes :]


def _candidates(folder: Path, suffix: str) -> Iterator[tuple[Path, Header]]:
    with suppress(OSError):
        entries = [entry for entry in os.scandir(folder) if entry.name.endswith(suffix)]
        for entry in sorted(entries, key=lambda entry: -entry.stat().st_mtime_ns)[:_MOST_CANDIDATES]:
            if header := read_header(Path(entry.path)):
                yield Path(entry.path), header
            else:
                remove_damaged([Path(entry.path)])


class PrefixCache:
    """The disk cache of one loaded model: its key, the sizes of its files, and the model's measured prefill rate."""

    def __init__(self, pool: StatePool, key: dict[str, Any], limit: int, keeps_replies: bool) -> None:
        """`key` has what must be the same for the numbers to be."""
        self.pool = pool
        self.limit, self.keeps_replies = limit, keeps_replies
        self.page_bytes = _entry_bytes(pool.store.saved_pages)
        self.snapshot_bytes = _entry_bytes(pool.store.saved_snapshots)
        tensors = *pool.store.saved_pages.items(), *pool.store.saved_snapshots.items()
        self._key = json.dumps([key, [[name, tensor.entry_bytes] for name, tensor in tensors]])
        self._prefilled, self._prefill_seconds = 0, 0.0

    def first_hash(self, salt: str) -> str:
        return _hash(self._key + salt, [])

    def saw_prefill(self, tokens: int, seconds: float) -> None:
        self._prefilled += tokens
        self._prefill_seconds += seconds

    def seconds_to_prefill(self, tokens: int) -> float:
        return tokens * self._prefill_seconds / max(self._prefilled, 1)


class DiskPrefix:
    """Loads one request's prefix from the disk cache, and saves what the request adds to it."""

    def __init__(self, cache: PrefixCache, salt: str) -> None:
        self.cache, self._pool, self._salt = cache, cache.pool, salt
        self._stored = 0  # how many of its tokens the disk had when it began
        self.diverges_at = 0  # where a recurrent model's prompt diverges from the pages on disk

    def load(self, tokens: list[int]) -> None:
        """Give the pool whatever the disk has beyond it. As in the pool, the last token is left to be read again."""
        if len(tokens) <= _FEWEST_LOADED:
            return
        in_pool, wanted = self._pool.find(tokens, self._salt), tokens[:-1]
        paths = self._page_paths(wanted)
        found, length = self._find_pages(wanted, paths)
        snapshot = None
        if self._pool.is_recurrent:
            self.diverges_at = length
            snapshot, length = self._find_snapshot(wanted[: max(length, in_pool.cached)], paths)
        if length < in_pool.length + _FEWEST_LOADED:
            self._stored = length
            return
        needed = [*found[: ceil_div(length, PAGE)], *(snapshot[:1] if snapshot else ())]
        if length > in_pool.cached:
            for index in range(in_pool.cached // PAGE, ceil_div(length, PAGE)):
                if not self._load_page(found[index], wanted[: min((index + 1) * PAGE, length)]):
                    remove_damaged([*found[index + 1 :], *needed[-1:]])  # This request writes them again.
                    return
        if snapshot:
            self._load_snapshot(*snapshot, wanted[:length])
        mark_used(needed)
        if self._pool.find(tokens, self._salt).length >= length:
            self._stored = length

    def is_worth_saving(self, length: int) -> bool:
        """Whether the first `length` tokens have enough that the disk lacks."""
        new, cache = length - self._stored, self.cache
        nbytes = ceil_div(new, PAGE) * cache.page_bytes + cache.snapshot_bytes
        seconds = cache.seconds_to_prefill(new)
        return (new >= PAGE or seconds >= _LEAST_SECONDS) and seconds >= _LEAST_SPEED_UP * nbytes / writer.rate

    def save_pages(self, sequence: Sequence, length: int) -> list[Path] | None:
        """Queue the missing pages of the first `length` tokens. Return all their files, or None if they do not fit."""
        cache, paths = self.cache, self._page_paths(sequence.tokens[:length])
        if len(paths) * cache.page_bytes + cache.snapshot_bytes > cache.limit:
            return None
        for index, path in enumerate(paths):
            if not writer.has(path, cache.page_bytes):
                tokens = sequence.tokens[index * PAGE : min((index + 1) * PAGE, length)]
                header = {"tokens": tokens, "state_at": 0, "end": 0}
                if not self._add(
                    path, header, self._pool.store.saved_pages, sequence.page_numbers[index], paths[:index]
                ):
                    return None
        return paths

    def save(self, sequence: Sequence, snapshot: Snapshot | None) -> None:
        """Queue all that is needed to go on from the sequence's end. A recurrent model needs the snapshot."""
        paths = self.save_pages(sequence, sequence.published)
        if paths and snapshot:
            first = min(snapshot.state_at // PAGE, len(paths) - 1)
            tokens = snapshot.tokens[first * PAGE :]
            path = paths[first].with_name(f"{_hash('', [*tokens, snapshot.state_at])}.snapshot")
            header = {"tokens": tokens, "state_at": snapshot.state_at, "end": snapshot.end}
            if not writer.has(path, self.cache.snapshot_bytes):
                self._add(path, header, self._pool.store.saved_snapshots, snapshot.index, paths)

    def _add(
        self, path: Path, header: Header, tensors: Mapping[str, SavedTensor], index: int, needed: list[Path]
    ) -> bool:
        if not writer.may_write(_entry_bytes(tensors), self.cache.limit):
            return False
        writer.wait_for_room(_entry_bytes(tensors))
        writer.add(path, header, [tensor.read([index]) for tensor in tensors.values()], needed, self.cache.limit)
        return True

    def _page_paths(self, tokens: list[int]) -> list[Path]:
        paths, folder, before = [], prefix_folder(), self.cache.first_hash(self._salt)
        for start in range(0, len(tokens), PAGE):
            own = _hash(before, tokens[start : start + PAGE])
            paths.append(folder / before / f"{own}.page")
            before = own
        return paths

    def _find_pages(self, tokens: list[int], paths: list[Path]) -> tuple[list[Path], int]:
        """The files that hold the longest prefix of the tokens, and that prefix's length."""
        for index, path in enumerate(paths):
            if not os.path.exists(path):
                wanted = tokens[index * PAGE : (index + 1) * PAGE]
                matches = [
                    (shared_length(x["tokens"], wanted), other) for other, x in _candidates(path.parent, ".page")
                ]
                shared, nearest = max(matches, default=(0, path))
                return [*paths[:index], nearest], index * PAGE + shared
        return paths, len(tokens)

    def _find_snapshot(self, tokens: list[int], paths: list[Path]) -> tuple[tuple[Path, Header] | None, int]:
        """The one that serves the longest prefix of the tokens, and that prefix's length."""
        for index in reversed(range(ceil_div(len(tokens), PAGE))):
            start, best, longest = index * PAGE, None, 0
            for path, header in _candidates(paths[index].parent, ".snapshot"):
                length = start + shared_length(header["tokens"], tokens[start:])
                if length >= header["state_at"] and length > longest:
                    best, longest = (path, header), length
            if best:
                return best, longest
        return None, 0

    def _load_page(self, path: Path, tokens: list[int]) -> bool:
        """The page is the last of these tokens."""

        def fill(data: memoryview, pages: list[int], first: int) -> None:
            assert first >= len(pages) - 1, "the pool has lost the pages before this one"
            if first < len(pages):
                _fill(self._pool.store.saved_pages, pages[-1], data)

        data = read_checked(path)
        return data is not None and self._pool.load(tokens, partial(fill, data), self._salt)

    def _load_snapshot(self, path: Path, header: Header, tokens: list[int]) -> None:
        if (data := read_checked(path)) is not None:
            snapshot = self._pool.snapshots.add(tokens, header["state_at"], header["end"], salt=self._salt)
            _fill(self._pool.store.saved_snapshots, snapshot.index, data)

"""The files of the prefix cache on disk: their format, their writing, and the limit on their size.

A file is a line of JSON, the tensors' bytes, and a checksum of both and of the file's name. It can always be made
again, so it is not synced, and a failed write is only noted.
"""

import json
import os
import shutil
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from longdraft.gguf_loader.cache import cache_folder, private_folder
from longdraft.gguf_loader.progress import note_once

_FOLDER = "prefixes"
_CHECKSUM_BYTES = 16
_LONGEST_HEADER = 1 << 16
_MOST_QUEUED = 48 << 20  # bytes that wait for the disk, or else one file. They come out of the plan's margin.
_SPARE_DISK = 2 << 30
_SMALLEST_CHARGE = 1 << 20  # A file counts as at least this large, which bounds the number of files.
_USUAL_RATE = 500e6  # bytes in a second, until writes have shown the disk's own
_TURNOVER_SECONDS = 3600  # To spare an SSD, a process writes the limit's worth of bytes at most once in this time.

Header = dict[str, Any]


def prefix_folder() -> Path:
    return cache_folder() / _FOLDER


def _checksum(path: Path, parts: Iterable[bytes | memoryview]) -> bytes:
    state = xxhash.xxh3_128(f"{path.parent.name}/{path.name}".encode())
    for part in parts:
        state.update(part)
    return state.digest()


def read_header(path: Path) -> Header | None:
    """It is not checked yet, so it serves only to choose a file."""
    with suppress(OSError, ValueError, RecursionError), path.open("rb") as file:
        match header := json.loads(file.readline(_LONGEST_HEADER)):
            case {"tokens": list(), "state_at": int(), "end": int()}:
                return dict(header)
    return None


def read_checked(path: Path) -> memoryview | None:
    """The tensors' bytes. A damaged file is removed."""
    with suppress(OSError):
        data = path.read_bytes()
        content = memoryview(data)[:-_CHECKSUM_BYTES]
        if _checksum(path, [content]) == data[-_CHECKSUM_BYTES:]:
            return content[data.index(b"\n") + 1 :]
        note_once(f"a damaged file in {prefix_folder()} was removed, and its text is prefilled again")
        path.unlink()
    return None


def remove_damaged(paths: list[Path]) -> None:
    for path in paths:
        read_checked(path)


def mark_used(paths: list[Path]) -> None:
    """Each file needs those before it. They get later times, so the oldest file is always one that none needs."""
    now = time.time_ns()
    for depth, path in enumerate(paths):
        with suppress(OSError):
            os.utime(path, ns=(now, now - 1000 * depth))


class _Stored(NamedTuple):
    used_at: int
    nbytes: int
    path: Path


def _stored() -> Iterator[_Stored]:
    for parent, _, names in os.walk(prefix_folder()):
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):  # Another process has removed it.
                status = path.stat()
                yield _Stored(status.st_mtime_ns, status.st_size, path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
        path.parent.rmdir()


def remove_all_prefixes() -> int:
    """Return the bytes that were freed."""
    files = list(_stored())
    for file in files:
        _remove(file.path)
    return sum(file.nbytes for file in files)


class PrefixWriter:
    """Writes files in a thread of its own. A process has one."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._changed = threading.Condition()
        self._queued: dict[Path, int] = {}  # with their bytes
        self._room = 0  # bytes that may be added before the folder is measured again
        self._written, self._seconds = _USUAL_RATE, 1.0
        self._recent, self._recent_at = 0.0, time.monotonic()  # the bytes that count against the turnover

    @property
    def rate(self) -> float:
        """Bytes in a second. The page cache makes writes look fast, so they can only lower the estimate."""
        return min(self._written / self._seconds, _USUAL_RATE)

    def has(self, path: Path, nbytes: int) -> bool:
        """A power cut can leave a file with fewer bytes than its tensors have."""
        with suppress(OSError):
            return path in self._queued or path.stat().st_size > nbytes
        return False

    def may_write(self, nbytes: int, limit: int) -> bool:
        now = time.monotonic()
        self._recent = max(self._recent - limit * (now - self._recent_at) / _TURNOVER_SECONDS, 0)
        self._recent_at = now
        return self._recent + nbytes <= limit

    def wait_for_room(self, nbytes: int) -> None:
        """Call it before a file's bytes are copied for `add`."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queued or sum(self._queued.values()) + nbytes <= _MOST_QUEUED)

    def add(self, path: Path, header: Header, parts: list[bytes], needed: list[Path], limit: int) -> None:
        """`needed` are the files that must be read before this one."""
        nbytes = sum(map(len, parts))
        self._recent += nbytes
        with self._changed:
            self._queued[path] = nbytes
        self._thread.submit(self._write, path, [json.dumps(header).encode() + b"\n", *parts], needed, limit)

    def finish(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._queued)

    def _write(self, path: Path, parts: list[bytes], needed: list[Path], limit: int) -> None:
        partial, started = path.with_name(f"{path.name}.{os.getpid()}.partial"), time.monotonic()
        try:
            mark_used(needed)
            private_folder(_FOLDER)
            if self._make_room(sum(map(len, parts)), limit, needed):
                path.parent.mkdir(0o700, exist_ok=True)
                with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
                    file.writelines([*parts, _checksum(path, parts)])
                partial.replace(path)
                mark_used([*needed, path])
                self._written += self._queued[path]
                self._seconds += time.monotonic() - started
        except OSError as error:
            _remove(partial)
            note_once(f"prompts are not kept in {prefix_folder()}: {error.strerror}")
        finally:
            parts.clear()  # Their memory is free before the next file is let in.
            with self._changed:
                del self._queued[path]
                self._changed.notify_all()

    def _make_room(self, nbytes: int, limit: int, needed: list[Path]) -> bool:
        """Other processes write here too, so each measures the folder again after a sixteenth of the limit."""
        charge = max(nbytes, _SMALLEST_CHARGE)
        if charge > self._room:
            files = sorted(_stored())
            available = shutil.disk_usage(prefix_folder()).free + sum(file.nbytes for file in files) - _SPARE_DISK
            limit = min(limit, available // 2)
            wanted = max(charge, limit // 16)
            used = sum(max(file.nbytes, _SMALLEST_CHARGE) for file in files)
            for file in files:
                if used + wanted > limit and file.path not in needed:
                    _remove(file.path)
                    used -= max(file.nbytes, _SMALLEST_CHARGE)
            self._room = min(wanted, limit - used)
        self._room -= charge
        return self._room >= 0


writer = PrefixWriter()

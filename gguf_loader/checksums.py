"""Checksums of the large files in the cache folder: repacked weights and converted models.

`NAME.checksum` is written with the file. `NAME.checked` says when the file last matched it, so that a warm start does
not read the file again.
"""

import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import xxhash

from longdraft.gguf_loader.cache import cache_folder, make_once
from longdraft.gguf_loader.identity import FileTimes
from longdraft.gguf_loader.progress import note, reporting

_PIECE_BYTES = 64 << 20


def checksum_path(path: Path) -> Path:
    return path.with_name(path.name + ".checksum")


def verdict_path(path: Path) -> Path:
    return path.with_name(path.name + ".checked")


def remove_with_checksum(path: Path) -> None:
    for each in (path, checksum_path(path), verdict_path(path)):
        each.unlink(missing_ok=True)


def forget_verdicts() -> None:
    """Every file is then checked in full when it is next used."""
    with suppress(OSError):
        for pattern in ("weights/*.checked", "models/**/*.checked", "checkpoints/*/*.checked"):
            for path in cache_folder().glob(pattern):
                path.unlink(missing_ok=True)


class CheckedFile:
    """A mapped file and its checksum. It stays usable if the file is removed."""

    def __init__(self, path: Path, advise: Callable[[mmap.mmap], object] | None = None) -> None:
        """`advise` is called before any page is read. Raises ValueError if the file is empty."""
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self.memory = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._expected = _contents(checksum_path(path))
        if advise:
            advise(self.memory)

    @property
    def has_changed(self) -> bool:
        """Since it was opened or last checked."""
        return self._current_stamp() != self._stamp

    def checksum(self) -> bytes:
        digest = xxhash.xxh3_128()
        with reporting(f"checking {self.path.name}", len(self.memory), "B") as progress:
            for start in range(0, len(self.memory), _PIECE_BYTES):
                with memoryview(self.memory)[start : start + _PIECE_BYTES] as piece:
                    digest.update(piece)
                    progress.add(len(piece))
        return digest.hexdigest().encode()

    def is_intact(self) -> bool:
        """This reads the whole file."""
        self._stamp = self._current_stamp()
        return self._stamp.size == len(self.memory) and self.checksum() == self._expected

    def passes(self, expires_at_boot: bool) -> bool:
        """As `is_intact`, but an earlier verdict holds for as long as the file is unchanged."""
        has_verdict = _contents(verdict_path(self.path)) == self._verdict(expires_at_boot)
        if not has_verdict and not self.is_intact():
            return False
        self.keep_verdict(expires_at_boot)
        return True

    def keep_verdict(self, expires_at_boot: bool) -> None:
        """The verdict's own time says when the file was last used."""
        with suppress(OSError):  # the folder may be read-only
            verdict_path(self.path).write_bytes(self._verdict(expires_at_boot))

    def _verdict(self, expires_at_boot: bool) -> bytes:
        return repr((tuple(self._stamp), psutil.boot_time() if expires_at_boot else None)).encode()

    def _current_stamp(self) -> FileTimes:
        return FileTimes.of(os.fstat(self._descriptor))


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def open_checked(
    path: Path, expires_at_boot: bool, advise: Callable[[mmap.mmap], object] | None = None
) -> CheckedFile | None:
    """Return None if the file is missing or damaged."""
    try:
        file = CheckedFile(path, advise) if path.stat().st_size else None
    except FileNotFoundError:
        return None
    if file and file.passes(expires_at_boot):
        return file
    note(f"{path} is damaged: it does not match its checksum")
    return None


def make_with_checksum(
    path: Path,
    write: Callable[[Path], object],
    expires_at_boot: bool,
    advise: Callable[[mmap.mmap], object] | None = None,
) -> CheckedFile:
    """As `make_once`. It replaces a file that is there now, but not one that another process makes meanwhile."""

    def write_both(partial: Path) -> None:
        write(partial)
        with checksum_path(path).open("wb") as stored:
            stored.write(CheckedFile(partial).checksum())
            stored.flush()
            os.fsync(stored.fileno())

    file = CheckedFile(make_once(path, write_both, replaces=path.exists()), advise)
    file.keep_verdict(expires_at_boot)
    return file

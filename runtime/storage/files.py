"""Ways to write that lose nothing when the process or the power stops."""

import errno
import fcntl
import io
import json
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from longdraft.gguf_loader.errors import BadInput

STATE_INDEX = "longdraft-state.json"  # the first member of a state file, so its name is among the first bytes
SYNC_SECONDS = 1


def is_state_file(path: Path) -> bool:
    """Nothing else is ever replaced or removed under such a name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if STATE_INDEX.encode() in file.read(100):
            return True
    import zipfile  # only a file with a damaged start needs it

    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError), zipfile.ZipFile(path) as archive:
        return archive.namelist()[:1] == [STATE_INDEX]  # this list is at the file's end
    return False


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """The new file takes the name only when it is whole and on the disk. It keeps the old permissions within `mode`."""
    if path.exists() and not path.is_file():
        raise OSError(errno.EINVAL, "it is not a regular file")
    partial = path.with_name(f".{path.name}.longdraft-partial")  # one name, so that crashes do not pile up copies
    with open(os.open(partial, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            file.truncate()
            if path.exists():
                partial.chmod(path.stat().st_mode & (mode | 0o111))
            yield file
            file.flush()
            os.fsync(file.fileno())
            partial.replace(path)
        except BaseException:
            partial.unlink(missing_ok=True)
            raise


def as_line(record: Any) -> bytes:
    return json.dumps(record).encode() + b"\n"


def parsed(line: bytes) -> Any:
    """None for a line that is torn or damaged."""
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return None


def _refuse_irregular(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a regular file, so it could not be read again. Give a file's name.")


def read_lines(path: Path, start: int = 0) -> Iterator[bytes]:
    """From this byte on, each with its newline if it has one. Another process may be adding to the file."""
    try:
        _refuse_irregular(path)
        with path.open("rb") as file:
            file.seek(start)
            yield from file
    except OSError as error:
        raise BadInput(f"Cannot open {path}: {error.strerror}.") from error


def is_being_written(path: Path) -> bool:
    """Whether a `Journal` of it is open."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Lines(Protocol):
    """Where a run file's lines are kept. `Journal` describes the methods."""

    path: Path

    def lines(self) -> Iterator[bytes]: ...
    def mend(self) -> None: ...
    def add(self, record: Any) -> None: ...
    def clear(self) -> None: ...
    def sync(self) -> None: ...
    def close(self) -> None: ...


class Journal:
    """A JSON Lines file that one process at a time adds to."""

    def __init__(self, path: Path, flags: int = 0) -> None:
        self.path, self._synced = path, time.monotonic()
        self._is_dirty = False
        _refuse_irregular(path)
        try:
            self._file = io.FileIO(os.open(path, os.O_RDWR | os.O_APPEND | flags, 0o666), "r+b")
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise BadInput(f"Another longdraft is writing to {path}. Wait for it, or stop it.") from error
        except OSError as error:
            raise BadInput(f"Cannot open {path}: {error.strerror}.") from error

    def lines(self) -> Iterator[bytes]:
        """One at a time, each with its newline if it has one."""
        self._file.seek(0)
        with open(self._file.fileno(), "rb", closefd=False) as reader:
            yield from reader

    def mend(self) -> None:
        """Drop a torn last line, or end one that lacks only its newline."""
        last = b"".join(deque(self.lines(), maxlen=1))
        if not last or last.endswith(b"\n"):
            return
        if parsed(last) is None:
            self._file.truncate(self._file.tell() - len(last))
        else:
            self._file.write(b"\n")

    def add(self, record: Any) -> None:
        """The system has the line at once, and the disk within about a second."""
        self._is_dirty = True
        with self._naming_errors():
            line = as_line(record)
            while line:
                line = line[self._file.write(line) :]
        if time.monotonic() - self._synced > SYNC_SECONDS:
            self.sync()

    def clear(self) -> None:
        with self._naming_errors():
            self._file.truncate(0)

    def sync(self) -> None:
        with self._naming_errors():
            if self._is_dirty:
                os.fsync(self._file.fileno())
        self._is_dirty = False
        self._synced = time.monotonic()

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(f"Cannot write {self.path}: {error.strerror}. What it holds so far is kept.") from error

    def close(self) -> None:
        self._file.close()

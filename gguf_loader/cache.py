"""The folder for converted models, repacked weights, compiled kernels and the records of downloads."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock
from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("LONGDRAFT_CACHE") or user_cache_path("longdraft"))


def private_folder(name: str) -> Path:
    """A folder in the cache that only its owner can enter, since a model may be private.

    The user may have named a cache folder that holds other things, so that one keeps its mode.
    """
    folder = cache_folder() / name
    with suppress(OSError):  # Whoever writes there reports the cause.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
    return folder


def lock_of(path: Path) -> BaseFileLock:
    """It is held while the file is made."""
    return FileLock(path.with_name(path.name + ".lock"))


def make_once(path: Path, write: Callable[[Path], object], replaces: bool = False) -> Path:
    """Have `write` make the file unless it exists, or if it `replaces` that one.

    It takes its name only when whole, whatever stops the process.
    """
    if path.exists() and not replaces:
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    with lock_of(path):
        if replaces or not path.exists():
            try:
                write(partial)
                with partial.open("r+b") as file:
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    return path

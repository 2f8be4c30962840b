"""Tells the files that longdraft downloaded from those that other programs put in the same hub cache.

Each download or conversion leaves one empty file, whose name is a hash of its real path, size and modification time.
So a file that another program replaces is no longer ours, and a lost record only makes `models rm` refuse.
"""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from longdraft.gguf_loader.cache import private_folder


def _mark_of(path: Path) -> Path:
    status = path.stat()
    facts = os.fsencode(f"{os.path.realpath(path)}\n{status.st_size}\n{status.st_mtime_ns}")
    return private_folder("downloads") / hashlib.sha256(facts).hexdigest()[:32]


def record(path: Path) -> None:
    with suppress(OSError):  # A cache folder that cannot be written must not stop a run.
        mark = _mark_of(path)
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()


def is_recorded(path: Path) -> bool:
    try:
        return _mark_of(path).exists()
    except OSError:
        return False


def forget(path: Path) -> None:
    """Call it while the file still exists."""
    with suppress(OSError):
        _mark_of(path).unlink()

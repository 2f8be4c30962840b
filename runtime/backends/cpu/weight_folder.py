"""The folder that keeps repacked weights between runs, and the bound on its size."""

import contextlib
import shutil
from pathlib import Path

from gguf_loader.cache import cache_folder

SUFFIX = ".panels"
SMALLEST_MAPPED = 32 << 20  # Fewer bytes of weights are repacked in a few milliseconds.
_SPARE_DISK = 1 << 30


def weight_folder() -> Path:
    return cache_folder() / "weights"


def _files() -> list[tuple[Path, int]]:
    """With their sizes, from the one that was used least recently. A killed run's partial file counts too."""
    found = []
    for path in (*weight_folder().glob(f"*{SUFFIX}"), *weight_folder().glob(f"*{SUFFIX}.partial")):
        with contextlib.suppress(OSError):  # another process has removed it
            status = path.stat()
            found.append((status.st_mtime, path, status.st_size))
    return [(path, size) for _, path, size in sorted(found)]


def room(limit: int | None) -> int:
    """The bytes that the folder may hold. With no limit, that is half of what it could take of its disk."""
    if limit == 0:
        return 0
    existing = next(folder for folder in weight_folder().absolute().parents if folder.exists())
    available = max(shutil.disk_usage(existing).free + sum(size for _, size in _files()) - _SPARE_DISK, 0)
    return available // 2 if limit is None else min(limit, available)


def make_room(new: Path, nbytes: int, most_bytes: int) -> None:
    """Remove the files that the new one outdates, and then those used least recently.

    A name is the source's place, its version and the choice of matrices, with dots between. A process that has
    mapped a removed file keeps its pages.
    """
    place, version, *_ = new.name.split(".")
    files = _files()
    outdated = [(path, size) for path, size in files if path.name.startswith(f"{place}.") and version not in path.name]
    total = sum(size for _, size in files) + nbytes
    for path, size in [*outdated, *(each for each in files if each not in outdated)]:
        if (path, size) in outdated or total > most_bytes:
            path.unlink(missing_ok=True)
            path.with_name(f"{path.name.removesuffix('.partial')}.lock").unlink(missing_ok=True)
            total -= size

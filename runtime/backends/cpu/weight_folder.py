"""The folder that keeps repacked weights between runs, and the bound on its size."""

import contextlib
import hashlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from filelock import Timeout

from longdraft.gguf_loader.cache import lock_of, private_folder
from longdraft.gguf_loader.checksums import remove_with_checksum, verdict_path

SUFFIX = ".panels"
SMALLEST_MAPPED = 32 << 20  # Fewer bytes of weights are repacked in a few milliseconds.
_SPARE_DISK = 1 << 30


def weight_folder() -> Path:
    return private_folder("weights")


def _files() -> list[tuple[Path, int]]:
    """With their sizes, from the one that was used least recently. A killed run's partial file counts too."""
    found = []
    for path in (*weight_folder().glob(f"*{SUFFIX}"), *weight_folder().glob(f"*{SUFFIX}.partial")):
        with contextlib.suppress(OSError):  # another process has removed it
            status = path.stat()
            used = verdict_path(path).stat().st_mtime if verdict_path(path).exists() else status.st_mtime
            found.append((used, path, status.st_size))
    return [(path, size) for _, path, size in sorted(found)]


def room(limit: int | None) -> int:
    """The bytes that the folder may hold. With no limit, that is half of what it could take of its disk."""
    if limit == 0:
        return 0
    try:
        folder = weight_folder().absolute()
        free = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists())).free
        available = max(free + sum(size for _, size in _files()) - _SPARE_DISK, 0)
    except OSError:  # the cache folder cannot be read
        return 0
    return available // 2 if limit is None else min(limit, available)


def _remove(path: Path) -> bool:
    """Return whether it is gone. A file that another process is writing stays."""
    lock = lock_of(path.with_name(path.name.removesuffix(".partial")))
    try:
        with lock.acquire(timeout=0):
            remove_with_checksum(path)
    except Timeout:
        return False
    return True


def remove_repacked(shards: Sequence[Path]) -> int:
    """Remove the files that were repacked from this model, and return their bytes. `WeightFile` names them.

    A split model's file can come from any choice of its shards. So for it only the shard's name is compared.
    """
    stems = [re.sub(r"[^\w-]", "_", shard.stem, flags=re.ASCII)[:80] for shard in shards]
    digest = hashlib.sha256(repr(([shards[0].resolve()],)).encode()).hexdigest()[:20]
    freed = 0
    for path, size in _files():
        stem, _, sources = path.name.partition(".")[0].rpartition("-")
        if stem in stems and (len(shards) > 1 or sources == digest) and _remove(path):
            freed += size
    return freed


def remove_all_repacked() -> int:
    """Return their bytes."""
    return sum(size for path, size in _files() if _remove(path))


def make_room(new: Path, nbytes: int, most_bytes: int) -> None:
    """Remove the files that the new one outdates, and then those used least recently.

    A name is the source's place, its version and the choice of matrices, with dots between. A process that has
    mapped a removed file keeps its pages.
    """
    place, version, *_ = new.name.split(".")
    for path, _ in _files():
        if path.name.startswith(f"{place}.") and not path.name.startswith(f"{place}.{version}."):
            _remove(path)
    files = _files()
    total = sum(size for _, size in files) + nbytes
    for path, size in files:
        if total > most_bytes and _remove(path):
            total -= size

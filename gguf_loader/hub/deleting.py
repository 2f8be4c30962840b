"""Deletes conversions and downloads. Each function returns the bytes that it freed."""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from longdraft.gguf_loader.cache import lock_of
from longdraft.gguf_loader.checksums import remove_with_checksum
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.hub import download_record
from longdraft.gguf_loader.hub.folders import snapshots
from longdraft.gguf_loader.hub.scan import size_of


def delete_file(path: Path) -> int:
    """Deleting a link frees nothing."""
    nbytes = 0 if path.is_symlink() else size_of(path)
    path.unlink(missing_ok=True)
    return nbytes


def delete_conversion(path: Path) -> int:
    try:
        with lock_of(path).acquire(timeout=0):
            download_record.forget(path)
            freed = delete_file(path) + delete_file(path.with_name(path.name + ".partial"))
            remove_with_checksum(path)
            return freed
    except Timeout as error:
        raise BadInput(f"Another process is converting {path}. Stop it, or let it finish.") from error


def delete_downloads(repository: Path, paths: Collection[Path]) -> int:
    """`paths` lie in a repository's folder of the hub cache. A blob stays while another file links to it.

    The hub's library can delete only whole revisions, which may hold other programs' files too.
    """
    _refuse_running_downloads(repository)
    targets = {path: Path(os.path.realpath(path)) for path in paths}
    others = (path for path in repository.glob("snapshots/**/*") if path not in targets)
    unused = set(targets.values()) - {Path(os.path.realpath(path)) for path in others}
    # A blob can itself be a link, into a store that all repositories share.
    blob_links = [path for path in repository.parent.glob("*--*/blobs/*") if path.is_symlink()]
    times = {snapshot: snapshot.stat() for snapshot in snapshots(repository)}
    freed = 0
    for target in unused:
        links = [link for link in blob_links if Path(os.path.realpath(link)) == target]
        own_links = [link for link in links if link.is_relative_to(repository)]
        if own_links == links:
            download_record.forget(target)
            freed += delete_file(target)
        freed += sum(map(delete_file, own_links))
    freed += sum(map(delete_file, paths))
    for snapshot, status in times.items():  # These times give the order of the revisions.
        with suppress(OSError):
            os.utime(snapshot, ns=(status.st_atime_ns, status.st_mtime_ns))
    _prune(repository)
    return freed


def _refuse_running_downloads(repository: Path) -> None:
    for lock in (repository.parent / ".locks" / repository.name).glob("*.lock"):
        try:
            FileLock(lock).acquire(timeout=0).lock.release()
        except Timeout as error:
            raise BadInput(f"Another process is downloading into {repository}. Stop it, or let it finish.") from error


def _prune(repository: Path) -> None:
    """A folder with neither blobs nor files has only the hub's bookkeeping left."""
    contents = *repository.glob("blobs/*"), *repository.glob("snapshots/**/*")
    if all(path.is_dir() for path in contents):
        with suppress(OSError):
            shutil.rmtree(repository)

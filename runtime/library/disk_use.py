"""What longdraft keeps on the disk, and the part of it that can be freed without a loss."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_state_path

from longdraft.gguf_loader.cache import cache_folder
from longdraft.gguf_loader.hub import scan
from longdraft.gguf_loader.hub.checkpoints import local_conversions, remove_unless_held
from longdraft.gguf_loader.hub.deleting import delete_downloads, delete_file
from longdraft.gguf_loader.hub.folders import snapshots
from longdraft.runtime.backends.cpu.kernel_folder import remove_kernels
from longdraft.runtime.backends.cpu.weight_folder import remove_all_repacked
from longdraft.runtime.kv_cache.prefix_files import prefix_folder, remove_all_prefixes
from longdraft.runtime.library.removal import Removed


class Use(NamedTuple):
    what: str
    path: Path
    nbytes: int


def _size_under(folder: Path) -> int:
    return sum(scan.size_of(Path(parent, name)) for parent, _, names in os.walk(folder) for name in names)


def remove_cached_prompts() -> int:
    """Earlier releases kept the last chat's KV cache in a file of its own."""
    return remove_all_prefixes() + delete_file(user_state_path("longdraft") / "chats" / "last.state")


def disk_use() -> list[Use]:
    """Downloads are not here, since the list of models has their sizes."""
    folders = {
        "repacked weights": cache_folder() / "weights",
        "conversions of repositories": cache_folder() / "models",
        "conversions of local checkpoints": cache_folder() / "checkpoints",
        "compiled kernels": cache_folder() / "kernels",
        "cached prompts": prefix_folder(),
        "kept chats and failed runs": user_state_path("longdraft"),
    }
    return [Use(what, folder, nbytes) for what, folder in folders.items() if (nbytes := _size_under(folder))]


def prune() -> Iterator[Removed]:
    """Remove what can be made again with no download, and the revisions that `pull` has replaced."""
    steps = {
        "repacked weights": remove_all_repacked,
        "compiled kernels": _remove_kernels,
        "conversions of local checkpoints": _remove_local_conversions,
        "older revisions of downloads": _remove_older_revisions,
        "cached prompts": remove_cached_prompts,
    }
    for what, remove in steps.items():
        if freed := remove():
            yield Removed(what, freed)


def _remove_kernels() -> int:
    folder = cache_folder() / "kernels"
    before = _size_under(folder)
    remove_kernels(folder)
    return before - _size_under(folder)


def _remove_local_conversions() -> int:
    """One whose checkpoint is gone or unknown may be the only copy, so it stays."""
    return sum(remove_unless_held(path) for folder in local_conversions() for path in folder.glob("*.gguf"))


def _remove_older_revisions() -> int:
    freed = 0
    for files in scan.file_sets():
        if ours := list(filter(files.is_ours, files.older)):
            freed += delete_downloads(scan.repository_of(ours[0]), ours)
    for _, repository in scan.hub_repositories():
        ranks = {snapshot: rank for rank, snapshot in enumerate(snapshots(repository))}
        paths = sorted(scan.checkpoint_files(repository), key=lambda path: ranks[path.parent])
        newest = {path.name: path for path in paths}
        if older := [path for path in paths if newest[path.name] != path]:
            freed += delete_downloads(repository, older)
    return freed

"""Finds the GGUF files in longdraft's cache and in other programs' folders. No model is opened."""

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from longdraft.gguf_loader.cache import cache_folder, lock_of
from longdraft.gguf_loader.hub.download_record import is_recorded
from longdraft.gguf_loader.hub.folders import (
    hub_caches,
    llama_cpp_folders,
    lm_studio_folders,
    ollama_folders,
    own_folders,
    snapshots,
)
from longdraft.gguf_loader.model_file import shard_names

CONVERTED, HUB, LLAMA_CPP, LM_STUDIO, OLLAMA = "converted", "hub", "llama.cpp", "lm-studio", "ollama"
MODELS_DIR = "models-dir"

_DEEPEST = 5  # levels of folders. The limit also ends a circle of links.
_OUR_PARTIAL_BLOB = "*." + "[0-9a-f]" * 16 + ".incomplete"  # as `download` names it


@dataclass(frozen=True)
class FileSet:
    """One GGUF file, or all the shards of a split one."""

    location: str
    repo: str | None
    file_name: str  # of the first shard, within the repository. For Ollama it is the tag.
    paths: tuple[Path, ...]  # A shard may be missing.
    older: tuple[Path, ...] = ()  # the same files in the repository's other revisions

    @property
    def nbytes(self) -> int:
        return sum(map(size_of, self.paths))

    def is_ours(self, path: Path) -> bool:
        """Whether longdraft downloaded or made this one of its files."""
        if self.location == CONVERTED:
            # LONGDRAFT_CACHE may hold the user's own models too. An unfinished conversion has only its lock file.
            return is_recorded(path) or os.path.exists(lock_of(path).lock_file)
        return self.location == HUB and is_recorded(path)


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def file_sets(models_dirs: Iterable[Path] = ()) -> list[FileSet]:
    """A link from one program's folder to another's copy of the same model is left out."""
    found: dict[tuple[str | None, str, str], FileSet] = {}
    of_programs = *_hub_files(), *_llama_cpp_files(), *_nested_files(LM_STUDIO, lm_studio_folders()), *_ollama_files()
    for files in (*_conversions(), *of_programs, *_nested_files(MODELS_DIR, own_folders(models_dirs))):
        found.setdefault((files.repo, files.file_name, os.path.realpath(files.paths[0])), files)
    return list(found.values())


def hub_repositories() -> Iterator[tuple[str, Path]]:
    for cache in hub_caches():
        for name in _glob(cache, "models--*"):
            yield name.removeprefix("models--").replace("--", "/", 1), cache / name


def repository_of(path: Path) -> Path:
    """The folder in a hub cache that holds this file."""
    return next(folder for _, folder in hub_repositories() if path.is_relative_to(folder))


def checkpoint_files(repository: Path) -> list[Path]:
    """The files that longdraft downloaded into this folder of the hub cache in order to convert them."""
    paths = (repository / name for name in _glob(repository, "snapshots/*/*") if not name.endswith(".gguf"))
    return list(filter(is_recorded, paths))


def partial_downloads(repository: Path) -> list[Path]:
    """Those of longdraft. Other programs name theirs in other ways."""
    return [repository / name for name in _glob(repository, f"blobs/{_OUR_PARTIAL_BLOB}")]


def _glob(folder: Path, pattern: str) -> list[str]:
    """A folder that cannot be read has none. Hidden files are left out."""
    return sorted(glob.glob(pattern, root_dir=folder))


def _ggufs_under(folder: Path) -> list[str]:
    names = (name for depth in range(_DEEPEST) for name in _glob(folder, "*/" * depth + "*.gguf"))
    return [name for name in names if not os.path.isdir(folder / name)]


def _sets(folder: Path, names: Iterable[str]) -> Iterator[tuple[str, tuple[Path, ...]]]:
    """The name of each first shard, and the paths of all shards."""
    for first in sorted({shard_names(name)[0] for name in names}):
        yield first, tuple(folder / shard for shard in shard_names(first))


def _conversions() -> Iterator[FileSet]:
    """A killed conversion leaves a partial file, which stands for a model that is missing."""
    cache = cache_folder()
    for source in ("models", "checkpoints"):
        names = _glob(cache, f"{source}/*/*.gguf") + _glob(cache, f"{source}/*/*.gguf.partial")
        for path in sorted({cache / name.removesuffix(".partial") for name in names}):
            model = path.stem.rpartition("-")[0]  # The type follows.
            repo = f"{path.parent.name}/{model}" if source == "models" else model
            yield FileSet(CONVERTED, repo, path.name, (path,))


def _hub_files() -> Iterator[FileSet]:
    """Of a file's revisions, the newest whole one counts, as it does for -hf."""
    for repo, folder in hub_repositories():
        revisions = defaultdict(list)
        for snapshot in snapshots(folder):
            for first, paths in _sets(snapshot, _ggufs_under(snapshot)):
                revisions[first].append(paths)
        for first, found in revisions.items():
            *older, paths = sorted(found, key=lambda paths: all(map(os.path.exists, paths)))
            yield FileSet(HUB, repo, first, paths, tuple(path for revision in older for path in revision))


def _llama_cpp_files() -> Iterator[FileSet]:
    """`user_model_file.gguf` lies beside `manifest=user=model=tag.json`, which shows where each part ends."""
    for folder in llama_cpp_folders():
        repos = {"/".join(name.split("=")[1:3]) for name in _glob(folder, "manifest=*=*=*.json")}
        for first, paths in _sets(folder, _glob(folder, "*.gguf")):
            files = FileSet(LLAMA_CPP, None, first, paths)
            for repo in sorted(repos, key=len):  # The longest match wins.
                prefix = repo.replace("/", "_") + "_"
                if first.startswith(prefix):
                    files = replace(files, repo=repo, file_name=first.removeprefix(prefix))
            yield files


def _nested_files(location: str, folders: list[Path]) -> Iterator[FileSet]:
    """The layout is `publisher/model/file.gguf`, or has fewer levels."""
    for folder in folders:
        for first, paths in _sets(folder, _ggufs_under(folder)):
            *parents, file_name = first.split("/", 2)
            yield FileSet(location, "/".join(parents) or None, file_name, paths)


def _ollama_files() -> Iterator[FileSet]:
    """The JSON file `manifests/host/user/model/tag` names the blob that holds the GGUF file."""
    for folder in ollama_folders():
        for manifest in _glob(folder, "manifests/*/*/*/*"):
            *_, user, model, tag = manifest.split("/")
            if blob := _ollama_blob(folder / manifest):
                repo = model if user == "library" else f"{user}/{model}"
                yield FileSet(OLLAMA, repo, tag, (folder / "blobs" / blob,))


def _ollama_blob(manifest: Path) -> str | None:
    """A model that Ollama runs in its cloud has none."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        for layer in json.loads(manifest.read_bytes())["layers"]:
            if layer["mediaType"] == "application/vnd.ollama.image.model":
                digest = re.fullmatch(r"sha256:([0-9a-f]{64})", layer["digest"])
                return f"sha256-{digest[1]}" if digest else None
    return None

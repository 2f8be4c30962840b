"""Removes what longdraft downloaded or made for a model, and nothing else."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.hub import scan
from longdraft.gguf_loader.hub.deleting import delete_conversion, delete_downloads
from longdraft.gguf_loader.model_file import shard_names
from longdraft.runtime.backends.cpu.weight_folder import remove_repacked
from longdraft.runtime.library.catalog import Catalog, Entry, Leftover

Target = Entry | Leftover | Path  # A path is a file that is not in the list.

_OWNERS = {
    scan.CONVERTED: "it is in LONGDRAFT_CACHE, but longdraft has no record of making it",
    scan.HUB: "it is in the Hugging Face hub cache, and longdraft has no record of downloading it",
    scan.LLAMA_CPP: "it belongs to llama.cpp",
    scan.MODELS_DIR: "it is in a folder of your models-dir setting",
    scan.OLLAMA: "it belongs to Ollama",
    scan.LM_STUDIO: "it belongs to LM Studio",
}


class Removed(NamedTuple):
    what: str
    nbytes: int


class Refused(NamedTuple):
    message: str


class Removal:
    """If any name is unknown or ambiguous, the constructor raises, and nothing is removed."""

    def __init__(self, names: Sequence[str], models_dirs: Sequence[Path] = ()) -> None:
        catalog = Catalog(models_dirs)
        self._targets: list[Target] = []
        for name in names:
            self._targets += [target for target in _targets(catalog, name) if target not in self._targets]
        self._companions = list(_companions(catalog, self._targets))

    def files(self) -> list[Path]:
        """Those that `run` deletes, apart from repacked weights."""
        paths: list[Path] = []
        for target in (*self._targets, *self._companions):
            if isinstance(target, Entry):
                paths += filter(target.files.is_ours, (*target.files.paths, *target.files.older))
            elif isinstance(target, Leftover):
                paths += target.paths
        return list(dict.fromkeys(paths))

    def run(self) -> Iterator[Removed | Refused]:
        return _remove([*self._targets, *self._companions])


def _remove(targets: Sequence[Target]) -> Iterator[Removed | Refused]:
    for target in targets:
        if isinstance(target, Entry):
            yield from _remove_entry(target)
        elif isinstance(target, Leftover):
            yield Removed(target.name, delete_downloads(target.repository, target.paths))
        else:
            yield from _remove_repacked(str(target), [target.with_name(name) for name in shard_names(target.name)])
            yield Refused(f"{target} is not removed: longdraft did not download or make it.")


def _targets(catalog: Catalog, name: str) -> Sequence[Target]:
    if os.path.isfile(name):
        return [catalog.at(Path(name)) or Path(name)]
    if entry := catalog.find(name):
        return [entry]
    wanted = name.casefold(), f"{name.casefold()}:unfinished"
    if leftovers := [leftover for leftover in catalog.leftovers() if leftover.name.casefold() in wanted]:
        return leftovers
    raise BadInput(f"No model is named {name}. `longdraft models` lists the names.")


def _remove_repacked(name: str, shards: Sequence[Path]) -> Iterator[Removed]:
    if freed := remove_repacked(shards):
        yield Removed(f"the repacked weights of {name}", freed)


def _remove_entry(entry: Entry) -> Iterator[Removed | Refused]:
    files, is_ours = entry.files, entry.is_ours
    yield from _remove_repacked(entry.name, files.paths)
    if files.location == scan.CONVERTED:
        if is_ours:
            yield Removed(entry.name, delete_conversion(entry.path))
    elif ours := list(filter(files.is_ours, (*files.paths, *files.older))):
        what = entry.name if is_ours else f"the files of {entry.name} that longdraft downloaded"
        yield Removed(what, delete_downloads(scan.repository_of(entry.path), ours))
    if not is_ours:
        yield Refused(f"{entry.name} is not removed: {_OWNERS[files.location]}. Its file is {str(entry.path)!r}.")


def _companions(catalog: Catalog, targets: Sequence[Target]) -> Iterator[Target]:
    """A repository's sidecars go with its last model, and its checkpoint with its last conversion."""
    models = [target for target in targets if isinstance(target, Entry) and target.facts.role == "model"]
    removed = [model for model in models if model.is_ours]
    for repo in dict.fromkeys(entry.files.repo for entry in removed):
        gone = [entry for entry in removed if entry.files.repo == repo]
        kept = [entry for entry in catalog.in_repo(repo, "model") if entry not in gone]
        if _has_conversion(gone) and not _has_conversion(kept):
            for name, folder in scan.hub_repositories():
                if name == repo and (paths := scan.checkpoint_files(folder)):
                    yield Leftover(f"the checkpoint of {repo}", folder, paths)
        if not kept:
            yield from (each for each in catalog.in_repo(repo, "sidecar") if each.is_ours and each not in targets)


def _has_conversion(entries: Sequence[Entry]) -> bool:
    return any(entry.files.location == scan.CONVERTED for entry in entries)

"""Says what each file on this machine is, and which one a name means."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.hub import scan
from longdraft.gguf_loader.hub.hub_names import choose_sidecar, tag_of
from longdraft.gguf_loader.hub.naming import names_of, short_forms, typable
from longdraft.gguf_loader.hub.scan import FileSet
from longdraft.gguf_loader.hub.skim import skim, weight_type
from longdraft.runtime.models.heads.sidecars import has_mtp_head, sidecar_kind

_OTHER_NAME = re.compile(r"mmproj|(?:^|[/_])imatrix[^/]*$|imatrix\.gguf$", re.I)
_OTHER_TYPES = "mmproj", "adapter", "imatrix"  # values of general.type
_SIDECAR_NAME = re.compile(r"(?:^|/)(mtp|dflash2?|dspark|lilicorr|eagle3)\d?[-_.][^/]*$", re.I)


class Facts(NamedTuple):
    role: Literal["model", "sidecar", "other"]
    weight_type: str | None = None
    architecture: str | None = None
    sidecar_kind: str | None = None  # as --spec-type names it
    has_mtp_head: bool = False
    problem: str | None = None


@dataclass(frozen=True)
class Entry:
    name: str
    aliases: frozenset[str]  # in folded case
    files: FileSet

    @property
    def path(self) -> Path:
        return self.files.paths[0]

    @property
    def is_ours(self) -> bool:
        """Whether longdraft downloaded or made all of it."""
        present = [path for path in self.files.paths if os.path.lexists(path)]
        return all(map(self.files.is_ours, present))

    @cached_property
    def facts(self) -> Facts:
        try:
            file = skim(self.files.paths)
        except BadInput as error:
            return _facts_by_name(self.files.file_name, str(error))
        architecture = file.metadata.get("general.architecture")
        if architecture == "clip" or file.metadata.get("general.type") in _OTHER_TYPES:
            return Facts("other")
        if not isinstance(architecture, str):
            return _facts_by_name(self.files.file_name, "no architecture")
        if kind := sidecar_kind(file):
            return Facts("sidecar", weight_type(file), architecture, kind)
        return Facts("model", weight_type(file), architecture, has_mtp_head=has_mtp_head(file))


def _facts_by_name(file_name: str, problem: str) -> Facts:
    if _OTHER_NAME.search(file_name):
        return Facts("other")
    if match := _SIDECAR_NAME.search(file_name):
        return Facts("sidecar", sidecar_kind=f"draft-{match[1].lower()}", problem=problem)
    return Facts("model", problem=problem)


class Leftover(NamedTuple):
    """What longdraft downloaded from a repository, and never made into a model."""

    name: str
    repository: Path
    paths: list[Path]

    @property
    def nbytes(self) -> int:
        return sum(map(scan.size_of, {Path(os.path.realpath(path)) for path in self.paths}))


class Catalog:
    """A header is read only when its facts are needed."""

    def __init__(self, models_dirs: Iterable[Path] = ()) -> None:
        self._entries: list[Entry] = []
        sets, later = scan.file_sets(models_dirs), (scan.OLLAMA, scan.MODELS_DIR)
        self._add([files for files in sets if files.location not in later])
        for location in later:  # their names are often short, so they get only the aliases that are still free
            self._add([files for files in sets if files.location == location])
        self._entries.sort(key=lambda entry: entry.name.casefold())

    def _add(self, sets: list[FileSet]) -> None:
        taken = {alias for entry in self._entries for alias in entry.aliases}
        for files, names in zip(sets, names_of(sets, taken), strict=True):
            aliases = frozenset(form.casefold() for name in names for form in short_forms(name))
            self._entries.append(Entry(names[0], aliases - taken, files))

    def models(self) -> list[Entry]:
        return [entry for entry in self._entries if entry.facts.role == "model"]

    def sidecars(self) -> list[Entry]:
        return [entry for entry in self._entries if entry.facts.role == "sidecar"]

    def in_repo(self, repo: str | None, role: str) -> list[Entry]:
        return [entry for entry in self._entries if repo and entry.files.repo == repo and entry.facts.role == role]

    def pulled_sidecar(self, model: Entry, kinds: Iterable[str]) -> Path | None:
        """Of the sidecars that longdraft downloaded from the model's repository, the one that -hf would take."""
        ours = {each.files.file_name: each.path for each in self.in_repo(model.files.repo, "sidecar") if each.is_ours}
        name = choose_sidecar([*ours, model.files.file_name], kinds, tag_of(model.files.file_name))
        return ours.get(name or "") if model.is_ours else None

    def leftovers(self) -> list[Leftover]:
        converted = {entry.files.repo for entry in self._entries if entry.files.location == scan.CONVERTED}
        found = []
        for repo, folder in scan.hub_repositories():
            paths = scan.partial_downloads(folder)
            if repo not in converted:
                paths += scan.checkpoint_files(folder)
            if paths:
                found.append(Leftover(typable(f"{repo}:unfinished"), folder, paths))
        return found

    def at(self, path: Path) -> Entry | None:
        """The entry that has this file. A link with another name does not count."""
        wanted = path.name, os.path.realpath(path)
        for entry in self._entries:
            if wanted in ((shard.name, os.path.realpath(shard)) for shard in entry.files.paths):
                return entry
        return None

    def find(self, name: str) -> Entry | None:
        """A name as the list shows it wins. A shorter one means a sidecar only if it means no model."""
        wanted = name.casefold()
        matches = [entry for entry in self._entries if wanted in entry.aliases and entry.facts.role != "other"]
        exact = [entry for entry in matches if entry.name.casefold() == wanted]
        models = [entry for entry in matches if entry.facts.role == "model"]
        candidates = exact or models or matches
        if len(candidates) > 1:
            listed = "".join(f"\n  {entry.name}" for entry in candidates)
            raise BadInput(f"{name} is ambiguous. Use one of these names:{listed}")
        return candidates[0] if candidates else None

"""Finds and opens model files. No weight is read, except to convert a checkpoint."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.hub.checkpoints import converted_folder, usable_conversion
from longdraft.gguf_loader.lora import add_adapters
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.ollama import TOWERS
from longdraft.runtime.config.options import Frontend, ModelSource
from longdraft.runtime.config.rope_overrides import note_idle_rope_options, override_rope

if TYPE_CHECKING:
    from longdraft.gguf_loader.hub.hub import Downloader

# The hub's library is slow to import, so only the functions that need it import it.

HeaderCheck = Callable[[ModelFile], None]


def _downloader(source: ModelSource, frontend: Frontend, check: Callable[[Path], None] | None = None) -> "Downloader":
    from longdraft.gguf_loader.hub import hub

    if source.headers_in:
        return hub.headers_only(source.headers_in, frontend.note)
    return hub.check_then_download(check) if check else hub.download_all


def fetch(
    repo: str,
    exact_file: str | None,
    source: ModelSource,
    frontend: Frontend,
    check: Callable[[Path], None] | None = None,
) -> Path:
    from longdraft.gguf_loader.hub.hub import fetch_model

    return fetch_model(
        repo, exact_file, source.token, source.offline, frontend.note, get=_downloader(source, frontend, check)
    )


def fetch_drafter(repo: str, kind: str, source: ModelSource, frontend: Frontend) -> Path | None:
    """The repository's sidecar of this kind, if it has one."""
    from longdraft.gguf_loader.hub.hub import fetch_sidecar

    return fetch_sidecar(repo, kind.removeprefix("draft-"), source.token, source.offline, _downloader(source, frontend))


def find_drafter(repo: str, source: ModelSource, frontend: Frontend, may_list: bool) -> Path | None:
    """The repository's sidecar of any kind, if it has one."""
    from longdraft.gguf_loader.hub.hub import find_sidecar

    return find_sidecar(repo, source.token, source.offline, may_list, get=_downloader(source, frontend))


def pulled_drafter(source: ModelSource, kind: str | None = None) -> Path | None:
    """For a model that is given by its name in the library: the sidecar that was downloaded with it."""
    if source.repo or not source.path or not _is_a_name(source.path):
        return None
    from longdraft.gguf_loader.hub.hub import SIDECAR_KINDS
    from longdraft.runtime.library.catalog import Catalog

    catalog = Catalog(source.models_dirs)
    entry = catalog.find(str(source.path))
    kinds = [kind.removeprefix("draft-")] if kind else SIDECAR_KINDS
    return catalog.pulled_sidecar(entry, kinds) if entry else None


def holds_a_model(repo: str) -> bool:
    from longdraft.gguf_loader.hub.hub import has_main_model

    return has_main_model(repo)


def _is_a_name(path: Path) -> bool:
    """A path that exists, is absolute or ends in .gguf is no name from the library."""
    return not (os.path.lexists(path) or path.is_absolute() or path.suffix == ".gguf")


def _located(path: Path, frontend: Frontend, repo_option: str, models_dirs: Sequence[Path]) -> Path:
    if not _is_a_name(path):
        return path
    from longdraft.gguf_loader.hub.hub_names import REPOSITORY_SPEC
    from longdraft.runtime.library.catalog import Catalog

    if entry := Catalog(models_dirs).find(str(path)):
        return entry.path
    remedy = "Check the path or the name."
    if REPOSITORY_SPEC.fullmatch(str(path)):
        remedy = f"To download it from the Hugging Face hub, use {frontend.spell(repo_option)} {path}."
    raise BadInput(f"{path} is neither a file nor a name that `longdraft models` lists. {remedy}")


def open_model(
    path: Path, frontend: Frontend, shards: Sequence[Path] = (), models_dirs: Sequence[Path] = ()
) -> ModelFile:
    """`path` is a GGUF file, the folder of a checkpoint, or a drafter's name in the library."""
    path = _located(path, frontend, "draft.repo", models_dirs)
    if os.path.isdir(path):
        path = converted_folder(path, frontend.note)
    path = usable_conversion(path, frontend.note)
    file = ModelFile.open(path, shards)
    if towers := [name for name in file.tensors if name.startswith(TOWERS)]:
        frontend.note(f"the image or audio tower of {path.name} is left out: longdraft reads only text")
        for name in towers:
            del file.tensors[name]
    return file


def open_target(source: ModelSource, frontend: Frontend, check: HeaderCheck | None = None) -> ModelFile:
    """Before a download, `check` is given the model as its header describes it."""
    note, spell = frontend

    def check_header(header: Path) -> None:
        assert check
        check(open_target(replace(source, path=header, repo=None, repo_file=None), frontend.without_notes()))

    path = source.path
    if source.repo:
        path = fetch(source.repo, source.repo_file, source, frontend, check_header if check else None)
    if path is None:
        raise BadInput(
            f"Name a model: a file with {spell('source.path')}, or a repository with {spell('source.repo')}."
        )
    if source.repo_file and not source.repo:
        note(f"{spell('source.repo_file')} has no effect without {spell('source.repo')}")
    file = open_model(_located(path, frontend, "source.repo", source.models_dirs), frontend, source.shards)
    file.metadata.update(source.overrides)
    override_rope(file, source.rope)
    note_idle_rope_options(file, source.rope, frontend)
    add_adapters(file, source.adapters)
    return file

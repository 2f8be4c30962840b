"""Finds and opens model files. No weight is read, except to convert a checkpoint."""

import os
from collections.abc import Sequence
from pathlib import Path

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.hub.checkpoints import converted_folder, usable_conversion
from longdraft.gguf_loader.lora import add_adapters
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.ollama import TOWERS
from longdraft.runtime.config.options import Frontend, ModelSource
from longdraft.runtime.config.rope_overrides import note_idle_rope_options, override_rope


def fetch(repo: str, exact_file: str | None, source: ModelSource, frontend: Frontend) -> Path:
    from longdraft.gguf_loader.hub.hub import fetch_model  # the hub's library is slow to import

    return fetch_model(repo, exact_file, source.token, source.offline, frontend.note)


def fetch_drafter(repo: str, kind: str, source: ModelSource) -> Path | None:
    """The repository's sidecar of this kind, if it has one."""
    from longdraft.gguf_loader.hub.hub import fetch_sidecar

    return fetch_sidecar(repo, kind.removeprefix("draft-"), source.token, source.offline)


def find_drafter(repo: str, source: ModelSource, may_list: bool) -> Path | None:
    """The repository's sidecar of any kind, if it has one."""
    from longdraft.gguf_loader.hub.hub import find_sidecar

    return find_sidecar(repo, source.token, source.offline, may_list)


def holds_a_model(repo: str) -> bool:
    from longdraft.gguf_loader.hub.hub import has_main_model

    return has_main_model(repo)


def _located(path: Path, frontend: Frontend, repo_option: str) -> Path:
    """A path that exists, is absolute or ends in .gguf stays as it is. Any other is a name from the library."""
    if os.path.lexists(path) or path.is_absolute() or path.suffix == ".gguf":
        return path
    from longdraft.gguf_loader.hub.hub_names import REPOSITORY_SPEC
    from longdraft.runtime.library.catalog import Catalog  # it imports the hub's library

    if entry := Catalog().find(str(path)):
        return entry.path
    remedy = "Check the path or the name."
    if REPOSITORY_SPEC.fullmatch(str(path)):
        remedy = f"To download it from the Hugging Face hub, use {frontend.spell(repo_option)} {path}."
    raise BadInput(f"{path} is neither a file nor a name that `longdraft models` lists. {remedy}")


def open_model(path: Path, frontend: Frontend, shards: Sequence[Path] = ()) -> ModelFile:
    """`path` is a GGUF file, the folder of a checkpoint, or a drafter's name in the library."""
    path = _located(path, frontend, "draft.repo")
    if os.path.isdir(path):
        path = converted_folder(path, frontend.note)
    path = usable_conversion(path, frontend.note)
    file = ModelFile.open(path, shards)
    if towers := [name for name in file.tensors if name.startswith(TOWERS)]:
        frontend.note(f"the image or audio tower of {path.name} is left out: longdraft reads only text")
        for name in towers:
            del file.tensors[name]
    return file


def open_target(source: ModelSource, frontend: Frontend) -> ModelFile:
    note, spell = frontend
    path = fetch(source.repo, source.repo_file, source, frontend) if source.repo else source.path
    if path is None:
        raise BadInput(
            f"Name a model: a file with {spell('source.path')}, or a repository with {spell('source.repo')}."
        )
    if source.repo_file and not source.repo:
        note(f"{spell('source.repo_file')} has no effect without {spell('source.repo')}")
    file = open_model(_located(path, frontend, "source.repo"), frontend, source.shards)
    file.metadata.update(source.overrides)
    override_rope(file, source.rope)
    note_idle_rope_options(file, source.rope, frontend)
    add_adapters(file, source.adapters)
    return file

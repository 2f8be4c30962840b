"""Finds and opens model files. No weight is read."""

from pathlib import Path

from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from runtime.preparing.options import Frontend, ModelSource


def fetch(repo: str, exact_file: str | None, source: ModelSource) -> Path:
    from gguf_loader.hub import fetch_model  # the hub's library is slow to import

    return fetch_model(repo, exact_file, source.token, source.offline)


def fetch_drafter(repo: str, kind: str, source: ModelSource) -> Path | None:
    """The repository's sidecar of this kind, if it has one."""
    from gguf_loader.hub import fetch_sidecar

    return fetch_sidecar(repo, kind.removeprefix("draft-"), source.token, source.offline)


def open_target(source: ModelSource, frontend: Frontend) -> ModelFile:
    note, spell = frontend
    path = fetch(source.repo, source.repo_file, source) if source.repo else source.path
    if path is None:
        raise BadInput(
            f"Name a model: a file with {spell('source.path')}, or a repository with {spell('source.repo')}."
        )
    if source.repo_file and not source.repo:
        note(f"{spell('source.repo_file')} has no effect without {spell('source.repo')}")
    file = ModelFile.open(path, list(source.shards))
    file.metadata.update(source.overrides)
    return file

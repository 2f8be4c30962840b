"""Finds and checks the model files that the flags name. No weight is read."""

from pathlib import Path
from typing import Any

from cli.flags import ModelFlags
from cli.messages import note
from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile

_PARSERS = {"int": int, "float": float, "str": str, "bool": {"true": True, "false": False}.__getitem__}


def fetch(repo: str, exact_file: str | None, flags: ModelFlags) -> Path:
    from gguf_loader.hub import fetch_model  # the hub's library is slow to import

    return fetch_model(repo, exact_file, flags.hf_token, flags.offline)


def fetch_drafter(repo: str, kind: str, flags: ModelFlags) -> Path | None:
    """The repository's sidecar for this `--spec-type`, if it has one."""
    from gguf_loader.hub import fetch_sidecar

    return fetch_sidecar(repo, kind.removeprefix("draft-"), flags.hf_token, flags.offline)


def _override(text: str) -> tuple[str, Any]:
    key, _, typed = text.partition("=")
    kind, _, value = typed.partition(":")
    try:
        return key, _PARSERS[kind](value)  # type: ignore[operator]
    except (KeyError, ValueError) as error:
        raise BadInput(f"--override-kv has {text!r}. Write KEY=TYPE:VALUE, with int, float, bool or str.") from error


def open_target(flags: ModelFlags) -> ModelFile:
    overrides = dict(_override(text) for listed in flags.overrides or () for text in listed.split(","))
    path = fetch(flags.hf_repo, flags.hf_file, flags) if flags.hf_repo else flags.model
    if path is None:
        raise BadInput("Name a model: a file with -m, or a repository with -hf.")
    if flags.hf_file and not flags.hf_repo:
        note("-hff has no effect without -hf")
    file = ModelFile.open(path, [Path(name) for name in flags.shards.split(",") if name])
    file.metadata.update(overrides)
    return file

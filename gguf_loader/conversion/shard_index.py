"""Says which files of a safetensors checkpoint hold its weights."""

import json
import re
from collections.abc import Collection
from pathlib import Path

from longdraft.gguf_loader.errors import BadInput

INDEX = "model.safetensors.index.json"

_USUAL_SHARD = re.compile(r"model[^/]*\.safetensors")
_ANY_SHARD = re.compile(r"[^/]*\.safetensors")


def has_weights(names: Collection[str]) -> bool:
    shard = _ANY_SHARD if INDEX in names else _USUAL_SHARD
    return any(map(shard.fullmatch, names))


def read_index(folder: Path, names: Collection[str]) -> dict[str, str]:
    """The file of each tensor. `names` are all the checkpoint's files, of which `folder` needs only the index."""
    if INDEX not in names or "model.safetensors" in names:  # An index beside that file is left from an earlier save.
        return {}
    try:
        files = json.loads((folder / INDEX).read_bytes())["weight_map"]
        return {key: name for key, name in files.items() if _ANY_SHARD.fullmatch(name)}
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise BadInput(f"{folder / INDEX} is damaged: {error!r:.300}. Download it again.") from error


def weight_files(folder: Path, names: Collection[str]) -> list[str]:
    """Those named `model*.safetensors`, and any others that the index lists, such as `layers-0.safetensors`."""
    listed = set(read_index(folder, names).values())
    if missing := listed.difference(names):
        raise BadInput(f"The checkpoint in {folder} is incomplete: {min(missing):.100} is missing.")
    return sorted(listed.union(filter(_USUAL_SHARD.fullmatch, names)))

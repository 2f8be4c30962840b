"""Finds the files of a safetensors checkpoint, and converts a local one into the cache."""

import hashlib
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path

from gguf_loader import download_record
from gguf_loader.cache import make_once, private_folder
from gguf_loader.errors import BadInput
from gguf_loader.shard_index import has_weights, weight_files

CONVERTED_TYPES = ("Q8_0", "Q4_0", "F16")  # the first is the default
SMALL_FILES = re.compile(r"[^/]*\.json|tokenizer\.model|chat_template\.jinja")


def is_checkpoint(names: Collection[str]) -> bool:
    return "config.json" in names and has_weights(names)


def check_convertible(folder: Path) -> None:
    """This needs only the small files."""
    from gguf_loader import convert  # it imports torch

    try:
        convert.read_config(folder)
    except (KeyError, ValueError, OSError) as error:
        raise BadInput(f"The checkpoint in {folder} is damaged or incomplete: {error!r}") from error


def convert_once(folder: Path, target: Path, type_name: str, note: Callable[[str], None]) -> Path:
    from gguf_loader import convert

    make_once(target, lambda partial: convert.convert(folder, partial, type_name, note))
    download_record.record(target)
    return target


def converted_folder(folder: Path, note: Callable[[str], None]) -> Path:
    """Return the GGUF file for a local checkpoint. A change to any of its files leads to a new conversion."""
    folder, type_name = folder.resolve(), CONVERTED_TYPES[0]
    try:
        names = sorted(path.name for path in folder.iterdir())
        if not is_checkpoint(names):
            raise BadInput(_no_checkpoint(folder, names))
        weights = weight_files(folder, names)
        stats = {name: (folder / name).stat() for name in names if name in weights or SMALL_FILES.fullmatch(name)}
    except OSError as error:
        raise BadInput(f"Cannot read {error.filename}: {error.strerror}.") from error
    versions = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()]
    key = hashlib.sha256(json.dumps([str(folder), versions]).encode()).hexdigest()[:16]
    target = private_folder("checkpoints") / key / f"{folder.name}-{type_name}.gguf"
    if target.exists():
        return target
    check_convertible(folder)
    note(f"{folder} is converted once, to {target}")
    return convert_once(folder, target, type_name, note)


def _no_checkpoint(folder: Path, names: list[str]) -> str:
    if model := next((name for name in names if name.endswith(".gguf")), None):
        return f"{folder} is a folder. Name a GGUF file in it, such as {folder / model}."
    return f"{folder} is a folder with no checkpoint, which needs config.json and model*.safetensors. Check the path."

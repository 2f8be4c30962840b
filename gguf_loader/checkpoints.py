"""Finds the files of a safetensors checkpoint, and converts a local one into the cache."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from gguf_loader import download_record
from gguf_loader.cache import cache_folder, private_folder
from gguf_loader.checksums import checksum_path, make_with_checksum, open_checked
from gguf_loader.errors import BadInput
from gguf_loader.shard_index import has_weights, weight_files

CONVERTED_TYPES = ("Q8_0", "Q4_0", "F16")  # the first is the default
SMALL_FILES = re.compile(r"[^/]*\.json|tokenizer\.model|chat_template\.jinja")

_SOURCE = "source"  # this file, beside a conversion, holds the path of its checkpoint


def is_checkpoint(names: Collection[str]) -> bool:
    return "config.json" in names and has_weights(names)


def check_convertible(folder: Path) -> None:
    """This needs only the small files."""
    from gguf_loader import convert  # it imports torch

    try:
        convert.read_config(folder)
    except (KeyError, ValueError, OSError) as error:
        raise BadInput(f"The checkpoint in {folder} is damaged or incomplete: {error!r}") from error


def is_usable(conversion: Path) -> bool:
    """Whether it exists and is undamaged. A damaged one is removed. Earlier releases stored no checksum."""
    if not checksum_path(conversion).exists():
        return conversion.exists()
    return open_checked(conversion, expires_at_boot=False) is not None


def refuse_damaged(path: Path) -> None:
    """For a conversion that is named by its path or from the library, so that its source is not known."""
    if checksum_path(path).exists() and path.is_relative_to(cache_folder()) and not is_usable(path):
        raise BadInput(f"{path} is gone or was damaged. To convert it again, name its folder or repository.")


def convert_once(folder: Path, target: Path, type_name: str, note: Callable[[str], None]) -> Path:
    from gguf_loader import convert

    make_with_checksum(target, lambda partial: convert.convert(folder, partial, type_name, note), expires_at_boot=False)
    download_record.record(target)
    return target


def converted_folder(folder: Path, note: Callable[[str], None]) -> Path:
    """Return the GGUF file for a local checkpoint. After a change to any of its files, a new one replaces it."""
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
    if is_usable(target):
        _replace_earlier_conversions(folder, target)
        return target
    check_convertible(folder)
    note(f"{folder} is converted once, to {target}")
    convert_once(folder, target, type_name, note)
    _replace_earlier_conversions(folder, target)
    return target


def local_conversions() -> dict[Path, Path | None]:
    """The folder of each conversion, with the checkpoint that it was made from, if that is recorded."""
    found: dict[Path, Path | None] = {}
    for folder in (cache_folder() / "checkpoints").glob("*/"):
        source = folder / _SOURCE
        found[folder] = Path(os.fsdecode(source.read_bytes())) if source.exists() else None
    return found


def _replace_earlier_conversions(checkpoint: Path, target: Path) -> None:
    with suppress(OSError):  # the source is recorded already, or the folder is read-only
        with (target.parent / _SOURCE).open("xb") as record:
            record.write(os.fsencode(checkpoint))
        for folder, source in local_conversions().items():
            if source == checkpoint and folder != target.parent:
                shutil.rmtree(folder)


def _no_checkpoint(folder: Path, names: list[str]) -> str:
    if model := next((name for name in names if name.endswith(".gguf")), None):
        return f"{folder} is a folder. Name a GGUF file in it, such as {folder / model}."
    return f"{folder} is a folder with no checkpoint, which needs config.json and model*.safetensors. Check the path."

"""Finds the files of a safetensors checkpoint, and converts a local one into the cache."""

import fcntl
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from longdraft.gguf_loader.cache import cache_folder, private_folder
from longdraft.gguf_loader.checksums import checksum_path, make_with_checksum, open_checked, remove_with_checksum
from longdraft.gguf_loader.conversion.shard_index import has_weights, weight_files
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.hub import download_record

CONVERTED_TYPES = ("Q8_0", "Q4_0", "F16")  # the first is the default
SMALL_FILES = re.compile(r"[^/]*\.json|tokenizer\.model|chat_template\.jinja")

_SOURCE = "source"  # this file, beside a conversion, holds the path of its checkpoint
_held: dict[Path, BinaryIO] = {}


def is_checkpoint(names: Collection[str]) -> bool:
    return "config.json" in names and has_weights(names)


def check_convertible(folder: Path) -> None:
    """This needs only the small files."""
    from longdraft.gguf_loader.conversion import convert  # it imports torch

    try:
        convert.read_config(folder)
    except (KeyError, ValueError, OSError) as error:
        raise BadInput(f"The checkpoint in {folder} is damaged or incomplete: {error!r}") from error


def is_usable(conversion: Path) -> bool:
    """Whether it exists and is undamaged. Earlier releases stored no checksum."""
    if not checksum_path(conversion).exists():
        return conversion.exists()
    return open_checked(conversion, expires_at_boot=False) is not None


def usable_conversion(path: Path, note: Callable[[str], None]) -> Path:
    """For a file that is named by its path, as a run file does. Any file but a conversion is returned as it is."""
    if not path.is_relative_to(cache_folder()):
        return path
    if is_usable(path):
        _hold(path)
        return path
    if checkpoint := local_conversions().get(path.parent):
        return converted_folder(checkpoint, note)
    if path.exists():
        advice = f"Name its folder or repository to convert it again, or delete {checksum_path(path)} to use it anyway"
        raise BadInput(f"{path} is damaged. {advice}.")
    return path


def _hold(conversion: Path) -> None:
    """While this process lives, no other removes the file. A new worker may have to load it."""
    if conversion not in _held:
        with suppress(OSError):
            _held[conversion] = conversion.open("rb")
            fcntl.flock(_held[conversion], fcntl.LOCK_SH)


def remove_unless_held(conversion: Path) -> int:
    """Return the bytes that were freed. The record of its checkpoint stays, so that its path can still be opened."""
    if own := _held.pop(conversion, None):
        own.close()
    with suppress(OSError), conversion.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_with_checksum(conversion)
        return os.fstat(file.fileno()).st_size
    return 0


def convert_once(folder: Path, target: Path, type_name: str, note: Callable[[str], None]) -> Path:
    from longdraft.gguf_loader.conversion import convert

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


def local_conversions() -> dict[Path, Path]:
    """The folder of each conversion whose checkpoint still exists, with that checkpoint."""
    records = cache_folder().glob(f"checkpoints/*/{_SOURCE}")
    sources = {record.parent: Path(os.fsdecode(record.read_bytes())) for record in records}
    return {folder: source for folder, source in sources.items() if (source / "config.json").exists()}


def _replace_earlier_conversions(checkpoint: Path, target: Path) -> None:
    # The source may be recorded already, and the folder may be read-only.
    with suppress(OSError), (target.parent / _SOURCE).open("xb") as record:
        record.write(os.fsencode(checkpoint))
    for folder, source in local_conversions().items():
        if source == checkpoint and folder != target.parent:
            for conversion in folder.glob("*.gguf"):
                remove_unless_held(conversion)


def _no_checkpoint(folder: Path, names: list[str]) -> str:
    if model := next((name for name in names if name.endswith(".gguf")), None):
        return f"{folder} is a folder. Name a GGUF file in it, such as {folder / model}."
    return f"{folder} is a folder with no checkpoint, which needs config.json and model*.safetensors. Check the path."

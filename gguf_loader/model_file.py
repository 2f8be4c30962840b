"""A model as a whole: the metadata and tensors of all its shards, with checked access."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from longdraft.gguf_loader import ollama
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.header import read_header
from longdraft.gguf_loader.identity import read_identity, read_stamp
from longdraft.gguf_loader.scales import attach_scales, refuse_unused_scale
from longdraft.gguf_loader.tensors import StoredTensor

T = TypeVar("T")

_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def shard_names(name: str) -> list[str]:
    """Name every file of the set that `name` belongs to, in order."""
    match = _SHARD_NAME.fullmatch(name)
    if not match or not int(match[2]):
        return [name]
    return [f"{match[1]}-{number:05}-of-{match[2]}.gguf" for number in range(1, int(match[2]) + 1)]


def _architecture_or_nothing(metadata: dict[str, Any]) -> str:
    return str(metadata.get("general.architecture", ""))


@dataclass(frozen=True)
class ModelFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]
    # For a file of Ollama's: each translated key's value as it is stored, or None, and its value in `metadata`.
    translated: dict[str, tuple[Any, Any]] = field(default_factory=dict)
    keys_read: set[str] = field(default_factory=set, compare=False, repr=False)  # all that `value` has been asked for

    @classmethod
    def open(cls, path: Path, extra_shards: Sequence[Path] = ()) -> "ModelFile":
        """Read the headers only. `path` may name any shard of a set."""
        paths = [path.parent / name for name in shard_names(path.name)]
        missing = [shard.name for shard in paths if not shard.exists()]
        if missing and path.exists():
            raise BadInput(
                f"{path} is one of {len(paths)} shards, and {missing[0]} is missing. Put them in one folder."
            )
        headers = [read_header(shard) for shard in (*paths, *extra_shards)]
        for number, (shard, (metadata, _)) in enumerate(zip(paths, headers, strict=False)):
            header = cls(shard, metadata, {})
            place = header.value("split.no", int, number) + 1, header.value("split.count", int, 0) or len(paths)
            if place != (number + 1, len(paths)):
                raise BadInput(
                    f"{shard} is shard {place[0]} of {place[1]}, but its name does not say so. "
                    f"Name it NAME-{place[0]:05}-of-{place[1]:05}.gguf, beside the others."
                )
        tensors: dict[str, StoredTensor] = {}
        for tensor in (tensor for _, listed in headers for tensor in listed):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise BadInput(f"{tensor.path} repeats the tensor {tensor.name}. Download the model again.")
        stored, keys, tensors = ollama.translate(headers[0][0], tensors)
        translated = {key: (stored.get(key), value) for key, value in keys.items()}
        return cls(paths[0], stored | keys, attach_scales(tensors, _architecture_or_nothing(stored)), translated)

    @cached_property
    def identity(self) -> str:
        """It is read once. So it names the weights that the file held then, whatever replaces the file later."""
        return self._read_identity()

    @cached_property
    def stamp(self) -> str:
        """It is read once, as `identity` is."""
        return read_stamp(self.path, self.tensors)

    def change_since_opened(self) -> str | None:
        """A message, if the file no longer holds the weights that `identity` names."""
        try:
            if self.identity == self._read_identity():
                return None
        except OSError as error:
            return f"{error.filename} cannot be read any more ({error.strerror})."
        return f"{self.path} holds other weights than when longdraft opened it."

    def _read_identity(self) -> str:
        """Run files store the identity, so a translation must not change it. A key that the user overrides does."""
        as_stored = {key: old for key, (old, new) in self.translated.items() if self.metadata.get(key) == new}
        metadata = {key: value for key, value in (self.metadata | as_stored).items() if value is not None}
        return read_identity(self.architecture, metadata, self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def architecture(self) -> str:
        return self.value("general.architecture", str)

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Return a metadata value. Without a default, the key must be there."""
        self.keys_read.add(key)
        found: Any = self.metadata.get(key, default)
        if found is None:
            raise BadInput(f"{self.path} lacks the metadata key {key}. Convert it again, or use --override-kv.")
        if kind is float and isinstance(found, int):
            found = float(found)
        if not isinstance(found, kind):
            raise BadInput(f"{self.path}: {key} should be of type {kind.__name__}, but it is {found!r:.60}.")
        return found

    def array(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        found = self.value(key, list, default)
        if found and not isinstance(found[0], kind):  # an array has one type
            raise BadInput(f"{self.path}: {key} should hold values of type {kind.__name__}, not {found[0]!r:.60}.")
        return found

    def tensor(self, name: str, *shape: int | None) -> StoredTensor:
        """Return a tensor that must have this shape. None stands for any length."""
        tensor = self.tensors.get(name)
        if tensor is None:
            raise BadInput(f"{self.path} lacks the tensor {name}. Download or convert the model again.")
        lengths = zip(shape, tensor.shape, strict=False)
        if len(shape) != len(tensor.shape) or any(not got or want not in (None, got) for want, got in lengths):
            raise BadInput(f"{self.path}: {name} has shape {tensor.shape}, but the metadata calls for {shape}.")
        refuse_unused_scale(tensor, self.tensors, _architecture_or_nothing(self.metadata))
        return tensor

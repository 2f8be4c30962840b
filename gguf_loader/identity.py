"""Tells one model from another without reading it whole. Run files store the result, so the method must not change."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from longdraft.gguf_loader.tensors import ScaledTensor, StoredTensor, source_files

_SAMPLE_BYTES = 4096


class FileTimes(NamedTuple):
    """Any write to a file moves its ctime, which, unlike its mtime, no program can set back."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @classmethod
    def of(cls, status: os.stat_result) -> FileTimes:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def read_stamp(model: Path, tensors: Mapping[str, StoredTensor]) -> str:
    """A hash of the sizes and times of its files. Unlike the identity, it changes with every edit, move or copy."""
    paths = {model, *(path for tensor in tensors.values() for path in source_files(tensor))}
    # Some file systems number their inodes anew at each mount.
    times = sorted(FileTimes.of(path.stat())._replace(inode=0) for path in paths)
    return hashlib.sha256(json.dumps(times).encode()).hexdigest()[:16]


def changed_note(subject: object) -> str:
    """For a model whose identity is the same as before, but whose stamp is not."""
    return (
        f"{subject} has been written to, moved or copied. If its weights were edited, the rest of the text may differ"
    )


def read_identity(architecture: str, metadata: Mapping[str, Any], tensors: dict[str, StoredTensor]) -> str:
    """A hash of its sizes, its tokens, and the start, middle and end of each tensor. Names and shards don't count."""
    digest = hashlib.sha256(_metadata_bytes(metadata, f"{architecture}.", "tokenizer.ggml.tokens"))
    scales = {tensor.scale.name: tensor.scale for tensor in tensors.values() if isinstance(tensor, ScaledTensor)}
    for name, tensor in sorted((tensors | scales).items()):
        digest.update(json.dumps([name, tensor.type, tensor.shape]).encode())
        size = min(tensor.nbytes, _SAMPLE_BYTES)
        with tensor.path.open("rb") as stored:
            for start in (0, (tensor.nbytes - size) // 2, tensor.nbytes - size):
                stored.seek(tensor.offset + start)
                digest.update(stored.read(size))
    return digest.hexdigest()


def tokenizer_identity(metadata: Mapping[str, Any]) -> str:
    """A hash of all that turns messages into tokens. Two uploads of the same weights often differ in this."""
    return hashlib.sha256(_metadata_bytes(metadata, "tokenizer.")).hexdigest()


def _metadata_bytes(metadata: Mapping[str, Any], *prefixes: str) -> bytes:
    keys = {key: value for key, value in metadata.items() if key.startswith(prefixes)}
    return json.dumps(keys, sort_keys=True, default=repr).encode()

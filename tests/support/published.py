"""Sparse files with the headers of published models, from the descriptions in `tests/data/published`.

A description was put together from the source that it names, and parts of it are inferred. No such file was downloaded.
A line of its `tensors` has a name, a shape and a type. A name gets `.weight` unless it ends with `!`.
A tensor of the blocks has `TYPE:LAYERS` for each of its types, where `0-2,7-39/4` stands for 0, 1, 2, 7, 11 and so on.
"""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from longdraft.gguf_loader.random_weights import tokenizer_keys
from longdraft.gguf_loader.sparse_file import write_sparse_gguf
from tests.support.paths import DATA

NAMES = sorted(path.stem for path in (DATA / "published").glob("*.toml"))
TensorInfo = tuple[str, str, tuple[int, ...]]


def _layers(text: str) -> Iterator[int]:
    for part in text.split(","):
        span, _, step = part.partition("/")
        first, _, last = span.partition("-")
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def _tensors(lines: str) -> Iterator[TensorInfo]:
    for name, sizes, *types in map(str.split, lines.splitlines()):
        name, shape = name[:-1] if name.endswith("!") else f"{name}.weight", tuple(map(int, sizes.split("x")))
        for type_name, _, layers in (each.partition(":") for each in types):
            for prefix in [f"blk.{layer}." for layer in _layers(layers)] if layers else [""]:
                yield prefix + name, type_name, shape


def parts_of(name: str) -> tuple[dict[str, Any], list[TensorInfo]]:
    """The metadata, and each tensor's name, type and shape. Only the first tokens of the vocabulary are listed."""
    found = tomllib.loads((DATA / "published" / f"{name}.toml").read_text())
    metadata = {"general.architecture": found["architecture"]} | tokenizer_keys() | found["other_keys"]
    for key, value in found["keys"].items():
        metadata[f"{found['architecture']}.{key}"] = value["repeat"] * value["times"] if type(value) is dict else value
    return metadata, list(_tensors(found["tensors"]))


def write_header(folder: Path, name: str) -> Path:
    return write_sparse_gguf(folder / f"{name}.gguf", *parts_of(name))

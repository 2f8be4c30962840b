"""Reads just enough of a model's headers to list it."""

import os
import struct
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.header import _LENGTH, MAX_VALUES, HeaderCutShort, _limit, _Reader
from longdraft.gguf_loader.model_file import ModelFile


class _Skimmer(_Reader):
    """It steps over arrays of strings. Decoding the vocabulary is most of the time that a header takes."""

    def _values(self, offset: int, kind: int, count: int) -> tuple[list[Any], int]:
        if kind != gguf.GGUFValueType.STRING or count == 1:
            return super()._values(offset, kind, count)
        self._values_read += count
        _limit("metadata values", self._values_read, MAX_VALUES)
        data, length_at, prefix = self.data.data, _LENGTH.unpack_from, _LENGTH.size
        last_start = len(data) - prefix
        for _ in range(count):
            if offset > last_start:
                self._reach(offset + prefix)
            offset += prefix + length_at(data, offset)[0]
        self._reach(offset)
        return [], offset


def skim(shards: Sequence[Path]) -> ModelFile:
    """The result has no vocabulary, so it cannot run. An error's message is a few words for a table."""
    if missing := sum(not os.path.isfile(path) for path in shards):
        raise BadInput(f"{missing} of {len(shards)} shards missing" if len(shards) > 1 else "file missing")
    headers = [_skim_one(path) for path in shards]
    tensors = {tensor.name: tensor for header in headers for tensor in header.stored}
    return ModelFile(shards[0], headers[0].metadata, tensors)


def lacks_part_of_header(path: Path) -> bool:
    """Whether the file ends within its header. Any other fault is left for `read_header` to describe."""
    try:
        _Skimmer(path)
    except (BadInput, ValueError, LookupError, ArithmeticError, struct.error) as error:
        return isinstance(error, HeaderCutShort)
    return False


def _skim_one(path: Path) -> _Skimmer:
    try:
        header = _Skimmer(path)
    except OSError as error:
        raise BadInput(f"cannot be read: {error.strerror}") from error
    except BadInput as error:
        raise BadInput("unsupported weight type") from error
    except (ValueError, LookupError, ArithmeticError, struct.error) as error:
        raise BadInput("damaged header") from error
    if any(tensor.offset + tensor.nbytes > len(header.data) for tensor in header.stored):
        raise BadInput("cut short")
    return header


def weight_type(file: ModelFile) -> str | None:
    """The mix that the header names, such as Q4_K_M, or else the type that most bytes have."""
    declared = file.metadata.get("general.file_type")
    for known in gguf.LlamaFileType:
        if known == declared and known != gguf.LlamaFileType.GUESSED:
            return known.name.partition("_")[2]  # MOSTLY_ or ALL_ comes first.
    sizes: Counter[str] = Counter()
    for tensor in file.tensors.values():
        sizes[tensor.type] += tensor.nbytes
    return max(sizes, key=sizes.__getitem__, default=None)

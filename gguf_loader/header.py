"""The header of one GGUF file: its metadata and where its tensors lie."""

import math
import struct
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from gguf_loader.errors import BadInput

_LENGTH = struct.Struct("<Q")
_ARRAY_START = struct.Struct("<IQ")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk. A row is a run along the last axis of `shape`."""

    name: str
    type: str
    shape: tuple[int, ...]
    path: Path
    offset: int
    row_bytes: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes

    def split(self, row_counts: list[int]) -> list["StoredTensor"]:
        """Treat runs of rows as matrices of their own."""
        starts = accumulate(row_counts, initial=0)
        return [
            replace(self, shape=(count, self.shape[-1]), offset=self.offset + start * self.row_bytes)
            for start, count in zip(starts, row_counts, strict=False)
        ]

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        """Map some rows. Their pages leave the process with the array, so a load never holds two copies of a model."""
        return np.memmap(self.path, np.uint8, "c", self.offset + first * self.row_bytes, (count, self.row_bytes))

    def read_floats(self) -> NDArray[np.float32]:
        values = gguf.dequantize(self.read_rows(0, self.rows), gguf.GGMLQuantizationType[self.type])
        return np.array(values).reshape(self.shape)


@dataclass(frozen=True)
class WidenedTensor(StoredTensor):
    """Reads as F16, whatever the file holds."""

    source: StoredTensor

    @classmethod
    def of(cls, source: StoredTensor) -> "WidenedTensor":
        return cls(source.name, "F16", source.shape, source.path, source.offset, 2 * source.shape[-1], source)

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        values = gguf.dequantize(self.source.read_rows(first, count), gguf.GGMLQuantizationType[self.source.type])
        return values.astype(np.float16).view(np.uint8)


class _Reader(gguf.GGUFReader):
    """The stock reader, without its numpy views of every string and every tensor, which take seconds to make."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.stored: list[StoredTensor] = []
        super().__init__(path)

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order == "S":
            raise ValueError("it is big-endian")
        self.data = np.asarray(self.data)  # type: ignore[assignment]  # plain arrays slice faster than a memmap
        for _ in range(count):
            (key,), offs = self._values(offs, gguf.GGUFValueType.STRING, 1)
            (kind,), offs = self._values(offs, gguf.GGUFValueType.UINT32, 1)
            if kind == gguf.GGUFValueType.ARRAY:
                kind, length = _ARRAY_START.unpack_from(self.data.data, offs)
                self.metadata[key], offs = self._values(offs + _ARRAY_START.size, kind, length)
            else:
                (self.metadata[key],), offs = self._values(offs, kind, 1)
        self.alignment = self.metadata.get("general.alignment", self.alignment)
        if not isinstance(self.alignment, int) or self.alignment < 1:
            raise ValueError(f"its alignment is {self.alignment!r}")
        return offs

    def _values(self, offset: int, kind: int, count: int) -> tuple[list[Any], int]:
        data = self.data.data
        if count > len(data) - offset:
            raise ValueError("its header runs past the end of the file")
        if kind != gguf.GGUFValueType.STRING:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[gguf.GGUFValueType(kind)], count, offset)
            return numbers.tolist(), offset + numbers.nbytes
        strings = []
        for _ in range(count):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            if offset > len(data):
                raise ValueError("its header runs past the end of the file")
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return strings, offset

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, dims, type_id, offset = field.parts
            kind = gguf.GGMLQuantizationType(type_id[0])
            shape = tuple(reversed(dims.tolist()))
            row_bytes = gguf.quant_shape_to_byte_shape(shape, kind)[-1]
            start = int(start_offs) + int(offset[0])
            self.stored.append(StoredTensor(field.name, kind.name, shape, self.path, start, row_bytes))


def read_header(path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    """Return the metadata and tensors of one file, after checking that all of its data is there."""
    try:
        reader = _Reader(path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        raise BadInput(f"{path} is not a usable GGUF file ({error}). Check the path, or download it again.") from error
    needed, size = max((t.offset + t.nbytes for t in reader.stored), default=0), len(reader.data)
    if size < needed:
        raise BadInput(f"{path} is cut short: it has {size:,} bytes and needs {needed:,}. Download it again.")
    return reader.metadata, reader.stored

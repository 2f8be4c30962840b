"""The header of one GGUF file: its metadata and where its tensors lie."""

import struct
from itertools import pairwise
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader.blocks import OTHER_QUANTIZATION, TYPE_IDS, stored_row_bytes
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.foreign_files import why_not_gguf
from longdraft.gguf_loader.tensors import StoredTensor

MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = MAX_TENSORS = 16_384  # in one file
MAX_VALUES = 4_000_000  # in all metadata arrays together

_TYPE_NAMES = {number: name for name, number in TYPE_IDS.items()}
_LENGTH = struct.Struct("<Q")
_ARRAY_START = struct.Struct("<IQ")


class HeaderCutShort(ValueError):
    pass


class _Reader(gguf.GGUFReader):
    """The stock reader, without its numpy views of every string and every tensor, which take seconds to make."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, Any] = {}
        self.stored: list[StoredTensor] = []
        self._values_read = 0
        super().__init__(path)

    def _reach(self, end: int) -> None:
        if end > len(self.data):
            raise HeaderCutShort(f"its header runs past the end of its {len(self.data):,} bytes")
        _limit("bytes of header", end, MAX_HEADER_BYTES)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        self._reach(offset + int(count) * np.dtype(dtype).itemsize)
        return super()._get(offset, dtype, count, override_order)

    def _build_tensor_info(self, offs: int, count: int) -> tuple[int, list[gguf.ReaderField]]:
        _limit("tensors", count, MAX_TENSORS)
        self.header_end, fields = super()._build_tensor_info(offs, count)
        return self.header_end, fields

    def _build_fields(self, offs: int, count: int) -> int:
        if self.byte_order == "S":
            raise ValueError("it is big-endian")
        _limit("metadata keys", count, MAX_KEYS)
        self.data = np.asarray(self.data)  # type: ignore[assignment]  # plain arrays slice faster than a memmap
        for _ in range(count):
            (key,), offs = self._values(offs, gguf.GGUFValueType.STRING, 1)
            (kind,), offs = self._values(offs, gguf.GGUFValueType.UINT32, 1)
            if kind == gguf.GGUFValueType.ARRAY:
                self._reach(offs + _ARRAY_START.size)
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
        self._values_read += count
        _limit("metadata values", self._values_read, MAX_VALUES)
        if kind != gguf.GGUFValueType.STRING:
            if kind not in self.gguf_scalar_to_np:
                raise ValueError(f"a metadata value has the unknown type {kind}")
            numbers = self._get(offset, self.gguf_scalar_to_np[gguf.GGUFValueType(kind)], count)
            return numbers.tolist(), offset + numbers.nbytes
        strings, room = [], min(len(data), MAX_HEADER_BYTES) - _LENGTH.size
        for _ in range(count):
            start = offset + _LENGTH.size
            if offset > room:
                self._reach(start)
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            if offset > room:
                self._reach(offset)
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return strings, offset

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, dims, type_id, offset = field.parts
            if not 1 <= len(dims) <= 4:
                raise ValueError(f"{field.name!r:.80} has {len(dims)} dimensions")
            if (type_name := _TYPE_NAMES.get(int(type_id[0]))) is None:
                raise BadInput(
                    f"{self.path}: {field.name!r:.80} has the unknown type {type_id[0]}. "
                    f"The file is for a newer llama.cpp or for a fork, or it is damaged. {OTHER_QUANTIZATION}"
                )
            if int(offset[0]) % self.alignment:
                raise ValueError(f"{field.name!r:.80} is not aligned")
            shape = tuple(reversed(dims.tolist()))
            row_bytes = stored_row_bytes(type_name, shape[-1])
            start = int(start_offs) + int(offset[0])
            self.stored.append(StoredTensor(field.name, type_name, shape, self.path, start, row_bytes))
        for first, second in pairwise(sorted(self.stored, key=lambda tensor: tensor.offset)):
            if first.offset + first.nbytes > second.offset:
                raise ValueError(f"{first.name!r:.80} overlaps {second.name!r:.80}")


def _limit(what: str, count: int, most: int) -> None:
    if count > most:
        raise ValueError(f"it claims {count:,} {what}, and the limit is {most:,}")


def read_header(path: Path) -> tuple[dict[str, Any], list[StoredTensor]]:
    """Return the metadata and tensors of one file, after checking that all of its data is there."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is a folder, a pipe or a device")
        if message := why_not_gguf(path):
            raise BadInput(message)
        reader = _Reader(path)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (ValueError, KeyError, IndexError, OverflowError, struct.error) as error:
        raise BadInput(f"{path} is not a usable GGUF file ({error}). Check the path, or download it again.") from error
    needed, size = max((t.offset + t.nbytes for t in reader.stored), default=reader.header_end), len(reader.data)
    if size < needed:
        raise BadInput(f"{path} is cut short: it has {size:,} bytes and needs {needed:,}. Download it again.")
    if "split.count" in reader.metadata and b"GGUF" in reader.data[needed:][:4096].tobytes():
        raise BadInput(f"{path} holds several shards joined with cat. Keep them as separate files, and name the first.")
    return reader.metadata, reader.stored

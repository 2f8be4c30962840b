"""Tensors on disk, and views that rearrange, widen or scale their rows as they are read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader import fp8
from longdraft.gguf_loader.blocks import (
    BLOCK_TYPES,
    FP8,
    ROW_SCALE_BYTES,
    ROW_SCALED_TYPES,
    WIDENED_TYPES,
    stored_row_bytes,
)
from longdraft.gguf_loader.errors import BadInput


def dequantize(rows: NDArray[np.uint8], type_name: str) -> NDArray[np.float32]:
    if type_name == FP8:
        return fp8.decode(rows)
    if type_name in ("Q1_0", "Q2_0"):  # the gguf package cannot read these
        kind = BLOCK_TYPES[type_name]
        blocks, (codes,) = rows.reshape(-1, kind.nbytes), kind.codes
        levels = (blocks[:, codes.offsets] >> np.array(codes.shifts, np.uint8) & 2**codes.width - 1) << kind.code_shift
        values = blocks[:, :2].view(np.float16) * (levels - np.float32(kind.zero))
        return np.reshape(values, (*rows.shape[:-1], -1))
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[type_name])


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

    def picked(self, run: int, within: range | tuple[int, ...]) -> "StoredTensor":
        """The matrix of these rows from each run of rows. An index past the run gives a row of zeros."""
        if len(within) == run and tuple(within) == tuple(range(run)):
            return replace(self, shape=(self.rows, self.shape[-1]))
        shape = self.rows // run * len(within), self.shape[-1]
        return PickedRows(self.name, self.type, shape, self.path, self.offset, self.row_bytes, self, run, within)

    def stacked(self, count: int) -> "StoredTensor":
        """The same rows as several matrices of one size."""
        return replace(self, shape=(count, self.rows // count, self.shape[-1]))

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        """Map some rows. Their pages leave the process with the array, so a load never holds two copies of a model."""
        return np.memmap(self.path, np.uint8, "c", self.offset + first * self.row_bytes, (count, self.row_bytes))

    def read_into(self, first: int, out: NDArray[np.uint8]) -> None:
        """Fill `out` with rows. One large read is faster than a mapping's page faults, above all on a cold disk."""
        with self.path.open("rb") as file:
            file.seek(self.offset + first * self.row_bytes)
            if file.readinto(out.data) != out.nbytes:
                raise BadInput(f"{self.path} ends within {self.name}. It was cut short after it was opened.")

    def read_scales(self, first: int, count: int) -> NDArray[np.float32]:
        """The number that each of some rows is multiplied by. Only FP8 and NVFP4 have any other than 1."""
        return np.ones(count, np.float32)

    def read_floats(self) -> NDArray[np.float32]:
        values = np.array(dequantize(self.read_rows(0, self.rows), self.type))
        if self.type in ROW_SCALED_TYPES:
            values *= self.read_scales(0, self.rows)[:, None]
        return values.reshape(self.shape)


@dataclass(frozen=True)
class ScaledTensor(StoredTensor):
    """FP8 or NVFP4 codes, whose scale is another tensor: one number, or one for each matrix of a stack."""

    scale: StoredTensor
    whole_offset: int  # `split` moves `offset`, and leaves this at the first row of the file's tensor
    rows_per_scale: int

    @classmethod
    def of(cls, codes: StoredTensor, scale: StoredTensor) -> "ScaledTensor":
        place = codes.path, codes.offset, codes.row_bytes
        return cls(codes.name, codes.type, codes.shape, *place, scale, codes.offset, codes.rows // scale.shape[0])

    def read_scales(self, first: int, count: int) -> NDArray[np.float32]:
        first += (self.offset - self.whole_offset) // self.row_bytes
        return self.scale.read_floats()[np.arange(first, first + count) // self.rows_per_scale]


@dataclass(frozen=True)
class TensorView(StoredTensor):
    """Its rows are worked out from those of another tensor."""

    source: StoredTensor

    def read_into(self, first: int, out: NDArray[np.uint8]) -> None:
        out[:] = self.read_rows(first, len(out))


@dataclass(frozen=True)
class WidenedTensor(TensorView):
    """Reads as the type that `WIDENED_TYPES` gives for the file's."""

    @classmethod
    def of(cls, source: StoredTensor) -> "WidenedTensor":
        wider = WIDENED_TYPES[source.type]
        row_bytes = stored_row_bytes(wider, source.shape[-1])
        return cls(source.name, wider, source.shape, source.path, source.offset, row_bytes, source)

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        values = dequantize(self.source.read_rows(first, count), self.source.type)
        return gguf.quantize(values, gguf.GGMLQuantizationType[self.type])


@dataclass(frozen=True)
class TransposedStack(TensorView):
    """Each matrix of a stack, transposed. It reads as F16, since quantized blocks run along the stored rows."""

    @classmethod
    def of(cls, source: StoredTensor) -> "TransposedStack":
        count, rows, columns = source.shape
        return cls(source.name, "F16", (count, columns, rows), source.path, source.offset, 2 * rows, source)

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        values = self.source.read_floats().transpose(0, 2, 1).reshape(self.rows, -1)
        return np.ascontiguousarray(values[first : first + count], np.float16).view(np.uint8)


@dataclass(frozen=True)
class ZeroPadded(TensorView):
    """A small matrix as F32, with columns of zeros after its own."""

    @classmethod
    def of(cls, source: StoredTensor, columns: int) -> "ZeroPadded":
        return cls(source.name, "F32", (source.rows, columns), source.path, source.offset, 4 * columns, source)

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        values = self.source.read_floats()[first : first + count]
        return np.pad(values, ((0, 0), (0, self.shape[1] - values.shape[1]))).view(np.uint8)


@dataclass(frozen=True)
class ScaledRows(TensorView):
    """FP8 or NVFP4 as the repackers take it. Each row is a float32 scale, and then its stored bytes.

    Kernels shift an E4M3 number into a float16, so the scale includes `fp8.HALF_FACTOR`.
    That shift makes a NaN finite. So a row of FP8 that holds one gets NaN as its scale.
    In NVFP4, as in llama.cpp, a group's scale has no sign, and its NaN stands for zero.
    """

    @classmethod
    def of(cls, source: StoredTensor) -> "ScaledRows":
        row_bytes = ROW_SCALE_BYTES + source.row_bytes
        return cls(source.name, source.type, source.shape, source.path, source.offset, row_bytes, source)

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        codes = self.source.read_rows(first, count)
        scales = self.source.read_scales(first, count) * np.float32(fp8.HALF_FACTOR)
        if self.type == FP8:
            scales[fp8.rows_with_nan(codes)] = np.nan
        else:
            scales /= 2  # the table of levels holds twice the FP4 values
            codes = codes.copy()
            of_groups = codes.reshape(count, -1, BLOCK_TYPES[self.type].nbytes)[..., :4]
            of_groups[:] = np.where(of_groups == 0x7F, 0, of_groups & 0x7F)
        return np.concatenate([scales[:, None].view(np.uint8), codes], axis=1)


@dataclass(frozen=True)
class PickedRows(TensorView):
    run: int
    within: range | tuple[int, ...]

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        return self._pick(self.source.read_rows, first, count)

    def read_scales(self, first: int, count: int) -> NDArray[np.float32]:
        return self._pick(self.source.read_scales, first, count)

    def _pick(self, read: Callable[[int, int], NDArray[Any]], first: int, count: int) -> NDArray[Any]:
        runs, index = np.divmod(np.arange(first, first + count), len(self.within))
        within = np.array(self.within)[index]
        wanted = runs * self.run + np.minimum(within, self.run - 1)
        low, high = int(wanted.min()), int(wanted.max())
        rows: NDArray[Any] = np.asarray(read(low, high + 1 - low))[wanted - low]
        rows[within >= self.run] = 0
        return rows


def source_files(value: object) -> Iterator[Path]:
    """The files that a tensor, or a view of tensors, is read from."""
    if isinstance(value, StoredTensor):
        yield value.path
        if type(value) is not StoredTensor:
            for each in fields(value):
                yield from source_files(getattr(value, each.name))
    elif isinstance(value, tuple):
        for item in value:
            if not isinstance(item, int):
                yield from source_files(item)

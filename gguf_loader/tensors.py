"""Tensors on disk, and views that rearrange or widen their rows as they are read."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from gguf_loader.errors import BadInput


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

    def read_floats(self) -> NDArray[np.float32]:
        values = gguf.dequantize(self.read_rows(0, self.rows), gguf.GGMLQuantizationType[self.type])
        return np.array(values).reshape(self.shape)


@dataclass(frozen=True)
class TensorView(StoredTensor):
    """Its rows are worked out from those of another tensor."""

    source: StoredTensor

    def read_into(self, first: int, out: NDArray[np.uint8]) -> None:
        out[:] = self.read_rows(first, len(out))


@dataclass(frozen=True)
class WidenedTensor(TensorView):
    """Reads as F16, whatever the file holds."""

    @classmethod
    def of(cls, source: StoredTensor) -> "WidenedTensor":
        return cls(source.name, "F16", source.shape, source.path, source.offset, 2 * source.shape[-1], source)

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        values = gguf.dequantize(self.source.read_rows(first, count), gguf.GGMLQuantizationType[self.source.type])
        return values.astype(np.float16).view(np.uint8)


@dataclass(frozen=True)
class PickedRows(TensorView):
    run: int
    within: range | tuple[int, ...]

    def read_rows(self, first: int, count: int) -> NDArray[np.uint8]:
        runs, index = np.divmod(np.arange(first, first + count), len(self.within))
        within = np.array(self.within)[index]
        wanted = runs * self.run + np.minimum(within, self.run - 1)
        low, high = int(wanted.min()), int(wanted.max())
        rows = np.asarray(self.source.read_rows(low, high + 1 - low))[wanted - low]
        rows[within >= self.run] = 0
        return rows

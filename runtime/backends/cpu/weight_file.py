"""A file of repacked matrices, which later runs map in place of repacking. Processes that map it share its pages.

The file has no header. Its name stands for all that its bytes depend on, and it gets that name only once it is whole.
It is compared with its checksum after each boot and after any change.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable, Collection, Iterable
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader import blocks
from longdraft.gguf_loader.checksums import make_with_checksum, open_checked, remove_with_checksum
from longdraft.gguf_loader.identity import FileTimes
from longdraft.gguf_loader.progress import note
from longdraft.gguf_loader.tensors import StoredTensor, source_files
from longdraft.runtime.backends.cpu.layout import weight_bytes
from longdraft.runtime.backends.cpu.memory import prefer_huge_pages
from longdraft.runtime.backends.cpu.weight_folder import SUFFIX, make_room, weight_folder
from longdraft.runtime.backends.sizes import round_up
from longdraft.runtime.errors import LastingFailure, RunFailure

_ALIGNMENT = 4096  # of each matrix. The file also ends with so much padding, which a kernel's last load may reach.
_WRITE_BYTES = 2 << 20  # Whole, aligned writes of this size let the page cache hold the file in huge pages.
# The code that decides the bytes of a panel.
_PACKING_CODE = (
    *(Path(blocks.__file__).with_name(f"{name}.py") for name in ("blocks", "fp8", "lora", "tensors")),
    *(Path(__file__).with_name(f"{name}.py") for name in ("grids", "packing", "panels", "repacker", "weight_file")),
    Path(__file__).parents[1] / "backend.py",
)

Pack = Callable[[list[StoredTensor]], Iterable[tuple[StoredTensor, NDArray[np.uint8]]]]  # pieces, in order


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def _size_of(matrix: StoredTensor) -> int:
    rows, columns = matrix.shape[-2:]
    return weight_bytes(matrix.type, matrix.rows // rows, rows, columns)


class WeightFile:
    def __init__(self, matrices: Collection[StoredTensor]) -> None:
        self._sources = sorted({path for matrix in matrices for path in source_files(matrix)})
        descriptions = {matrix: self._description(matrix) for matrix in matrices}
        self._matrices = sorted(matrices, key=descriptions.__getitem__)
        sizes = (round_up(_size_of(matrix), _ALIGNMENT) for matrix in self._matrices)
        *self._starts, end = accumulate(sizes, initial=0)
        self.nbytes = end + _ALIGNMENT
        self._version = self._source_version()
        stem = re.sub(r"[^\w-]", "_", self._sources[0].stem, flags=re.ASCII)[:80]
        place = f"{stem}-{_digest([path.resolve() for path in self._sources])}"
        self.path = weight_folder() / f"{place}.{self._version}.{_digest(sorted(descriptions.values()))}{SUFFIX}"

    def _description(self, matrix: StoredTensor) -> str:
        """It is the same from any working directory."""
        text = repr(matrix)
        for number, path in enumerate(self._sources):
            text = text.replace(repr(path), f"file {number}")
        return text

    def _source_version(self) -> str:
        stamps = [FileTimes.of(path.stat()) for path in self._sources]
        return _digest(stamps, version("gguf"), [path.read_bytes() for path in _PACKING_CODE])

    def open(self, pack: Pack, most_bytes: int, is_resident: bool) -> dict[StoredTensor, NDArray[np.uint8]]:
        """Map each matrix's bytes, after writing the file if need be. `most_bytes` bounds the whole folder."""
        advise = prefer_huge_pages if is_resident else None
        self._file = open_checked(self.path, expires_at_boot=True, advise=advise) or make_with_checksum(
            self.path, lambda partial: self._write(partial, pack, most_bytes), expires_at_boot=True, advise=advise
        )
        whole = np.frombuffer(self._file.memory, np.uint8)
        return {x: whole[start : start + _size_of(x)] for x, start in zip(self._matrices, self._starts, strict=True)}

    def check(self, is_suspect: bool) -> None:
        """Read the whole file if it has changed since its last check, or if it `is_suspect`."""
        if (is_suspect or self._file.has_changed) and not self._file.is_intact():
            with contextlib.suppress(OSError):
                remove_with_checksum(self.path)
            raise RunFailure(f"the repacked weights in {self.path} are damaged. The next load makes them again.")

    def _write(self, partial: Path, pack: Pack, most_bytes: int) -> None:
        for unusable in (partial, self.path):
            unusable.unlink(missing_ok=True)
        make_room(self.path, self.nbytes, most_bytes)
        starts = dict(zip(self._matrices, self._starts, strict=True))
        with partial.open("wb") as file:
            writer = _AlignedWriter(file)
            for matrix, piece in pack(self._matrices):
                writer.pad_to(starts[matrix])
                writer.write(piece)
            writer.pad_to(self.nbytes)
            writer.flush()
        if self._source_version() != self._version:
            raise LastingFailure(f"{self._sources[0]} changed while it was loading. Start again once it is whole.")
        note(
            f"{self.nbytes / 2**20:,.0f} MiB of repacked weights are kept in {self.path.parent}, for a quicker start; "
            "`longdraft models prune` removes them"
        )


class _AlignedWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._buffer, self._filled = file, np.empty(_WRITE_BYTES, np.uint8), 0

    def write(self, data: NDArray[np.uint8]) -> None:
        data = data.reshape(-1)
        while len(data):
            count = min(len(data), _WRITE_BYTES - self._filled)
            self._buffer[self._filled : self._filled + count], data = data[:count], data[count:]
            self._filled += count
            if self._filled == _WRITE_BYTES:
                self.flush()

    def pad_to(self, position: int) -> None:
        self.write(np.zeros(max(position - self._file.tell() - self._filled, 0), np.uint8))

    def flush(self) -> None:
        self._file.write(self._buffer[: self._filled].data)
        self._filled = 0

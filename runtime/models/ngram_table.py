"""Qwen4's table of n-gram embeddings. It holds tens of gigabytes, so the host reads single rows from the file."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tensors import StoredTensor, dequantize
from longdraft.runtime.models.shape import checked_tensor, of_layer, size

TABLE = "per_layer_token_embd.weight"
_MAX_ORDER, _MAX_HEADS = 8, 64


@dataclass(frozen=True)
class NgramTable:
    """Each head hashes a token and those before it to one row. The heads of bigrams come first, then of trigrams."""

    tensor: StoredTensor
    end_token: int  # an n-gram does not reach back across it
    multipliers: tuple[int, ...]  # for the token itself, then for each one before it
    offsets: tuple[int, ...]  # of each head's rows
    row_counts: tuple[int, ...]

    @classmethod
    def read(cls, file: ModelFile) -> "NgramTable":
        order = size(file, "ple.ngram_size")
        heads = (order - 1) * size(file, "ple.heads_per_ngram")
        if not 2 <= order <= _MAX_ORDER or heads > _MAX_HEADS:
            raise BadInput(
                f"{file.path} hashes n-grams of {order:,} tokens with {heads:,} heads. "
                f"Supported: 2 to {_MAX_ORDER} tokens, and up to {_MAX_HEADS} heads."
            )

        def listed(name: str, count: int) -> tuple[int, ...]:
            values = file.array(key := f"{file.architecture}.ple.{name}", int)[:count]
            if len(values) < count or min(values) < 0:
                raise BadInput(f"{file.path}: {key} needs {count} values of 0 or more.")
            return tuple(values)

        tensor = checked_tensor(file, TABLE, None, size(file, "embedding_length_per_layer_input"))
        offsets, row_counts = listed("head_offsets", heads), listed("head_vocab_sizes", heads)
        if not all(0 < count <= tensor.rows - offset for offset, count in zip(offsets, row_counts, strict=True)):
            raise BadInput(f"{file.path}: the heads' rows do not lie within the {tensor.rows:,} rows of {TABLE}.")
        end_token = of_layer(file, "ple.eos_token_id", 0)
        return cls(tensor, end_token, listed("layer_multipliers", order), offsets, row_counts)

    @property
    def order(self) -> int:
        return len(self.multipliers)

    @property
    def columns(self) -> int:
        return len(self.offsets) * self.tensor.shape[1]

    def look_up(self, earlier: Sequence[int], ids: Sequence[int]) -> NDArray[np.float32]:
        """The embeddings of `ids`, with the heads side by side. `earlier` ends with the tokens before them."""
        rows = self._hashed(earlier, ids).flatten()
        starts = self.tensor.offset + rows * self.tensor.row_bytes
        for start in starts.tolist():  # The disk then fetches all the rows at once, and not one for each page fault.
            within_page = start % mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_WILLNEED, start - within_page, within_page + self.tensor.row_bytes)
        table = np.frombuffer(self._mapping, np.uint8, self.tensor.nbytes, self.tensor.offset)
        values = dequantize(table.reshape(self.tensor.rows, -1)[rows], self.tensor.type)
        return values.reshape(len(ids), -1) * self._scale

    @cached_property
    def _scale(self) -> NDArray[np.float32]:
        """A table with a scale has one for all its rows."""
        return self.tensor.read_scales(0, 1)

    def _hashed(self, earlier: Sequence[int], ids: Sequence[int]) -> NDArray[np.int64]:
        """[token, head]"""
        reach = self.order - 1
        tokens = np.array([*[self.end_token] * reach, *earlier[-reach:], *ids], np.uint64)
        multipliers = np.array(self.multipliers, np.uint64)
        mixed, is_cut = tokens[-len(ids) :] * multipliers[0], np.zeros(len(ids), bool)
        hashes = []
        for distance in range(1, self.order):
            before = tokens[-len(ids) - distance : -distance]
            is_cut |= before == self.end_token
            mixed = mixed ^ np.where(is_cut, self.end_token, before) * multipliers[distance]
            hashes.append(mixed)
        by_head = np.stack(hashes, 1).repeat(len(self.offsets) // reach, 1)
        return (by_head % np.array(self.row_counts, np.uint64)).astype(np.int64) + self.offsets

    @cached_property
    def _mapping(self) -> mmap.mmap:
        with self.tensor.path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        mapping.madvise(mmap.MADV_RANDOM)
        return mapping

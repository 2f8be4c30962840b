"""What DFlash2 and LiLiCorr share: each row of the block keeps its best few tokens, and a draft is a path of them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import Batch, CandidateFeatures, Candidates, Lattice, Ops, Weight
from longdraft.runtime.backends.sizes import MAX_CANDIDATES
from longdraft.runtime.models.loading import Loader

if TYPE_CHECKING:
    from torch import Tensor


def candidate_count(file: ModelFile, key: str, vocabulary: int) -> int:
    if not 1 <= (count := file.value(key, int)) <= min(MAX_CANDIDATES, vocabulary):
        raise BadInput(f"{file.path}: {key} is {count:,}, but it must be from 1 to {MAX_CANDIDATES}.")
    return count


def candidate_buffers(loader: Loader, count: int, features: CandidateFeatures | None = None) -> Candidates:
    ids, slots = loader.rows("candidates", count, integers=True), loader.rows("slots", 1, integers=True)
    return Candidates(ids, loader.rows("candidates' logits", count), slots, features)


@dataclass(frozen=True)
class FindCandidates:
    logits: Tensor
    out: Candidates

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.top_candidates(batch, self.logits, self.out)


@dataclass(frozen=True)
class EmbedEach:
    """Looks up each column of `ids`, and puts the results side by side."""

    table: Weight
    ids: Tensor
    out: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        for ids, out in zip(self.ids.split(1, 1), self.out.split(self.table.columns, 1), strict=True):
            ops.embed(batch, self.table, out, ids)


@dataclass(frozen=True)
class ScoreCandidates:
    lattice: Lattice
    logits: Tensor

    def __call__(self, ops: Ops, batch: Batch) -> None:
        ops.score_candidates(batch, self.lattice, self.logits)

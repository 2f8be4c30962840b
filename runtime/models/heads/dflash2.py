"""DFlash2's selector. A candidate's score is its logit, plus how well it follows the token chosen before it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from longdraft.runtime.backends.ops import Lattice, Normed
from longdraft.runtime.models.heads.candidates import EmbedEach, FindCandidates, candidate_buffers, candidate_count
from longdraft.runtime.models.layers.basic import Embedding, Linear
from longdraft.runtime.models.loading import Layer, Loader
from longdraft.runtime.models.shape import aligned_size, size

if TYPE_CHECKING:
    from torch import Tensor


def selector(loader: Loader, vocabulary: int, states: Normed, logits: Tensor) -> tuple[list[Layer], Lattice]:
    """The layers that fill the lattice from the block's last states and logits."""
    file = loader.file
    count, rank = candidate_count(file, "dflash.selector_top_k", vocabulary), aligned_size(file, "selector_rank")
    predecessors, successors = (loader.matrix(f"selector_{x}", vocabulary, rank) for x in ("predecessor", "successor"))
    candidates, first, gate = candidate_buffers(loader, count), loader.rows("anchor", rank), loader.rows("gate", rank)
    outgoing, incoming = loader.rows("outgoing", count * rank), loader.rows("incoming", count * rank)
    layers: list[Layer] = [
        FindCandidates(logits, candidates),
        Linear(states, [(loader.matrix("selector_hidden", rank, size(file, "embedding_length")), gate)]),
        Embedding(predecessors, first),
        EmbedEach(predecessors, candidates.ids, outgoing),
        EmbedEach(successors, candidates.ids, incoming),
    ]
    return layers, Lattice(candidates, first, outgoing, incoming, gate, adds_logits=True)

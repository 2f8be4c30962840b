"""The ops of DFlash2 and LiLiCorr, for the rows of one block."""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad

from longdraft.runtime.backends.ops import FEATURE_EPS, FEATURES, Candidates, Lattice
from longdraft.runtime.backends.sizes import ROW_ALIGNMENT


def convolved(x: Tensor, coefficients: Tensor, base: Tensor) -> Tensor:
    taps = base.view(-1, x.shape[1])
    own = coefficients.view(len(x), len(taps), -1)
    weights = taps + own.repeat_interleave(x.shape[1] // own.shape[2], 2)
    return torch.stack([weights[:, tap] * pad(x, (0, 0, tap, 0))[: len(x)] for tap in range(len(taps))]).sum(0)


def find_candidates(logits: Tensor, out: Candidates, rows: slice) -> None:
    count = out.ids.shape[1]
    values, ids = (each[:, :count] for each in logits.sort(dim=1, descending=True, stable=True))
    out.ids[rows], out.logits[rows] = ids, values
    out.slots[rows, 0] = (torch.arange(len(logits)) - 1).clamp(0)
    if features := out.features:
        logprobs, rank = values - logits.logsumexp(1, keepdim=True), torch.arange(count).expand_as(values)
        raw = torch.stack([logprobs, logprobs.exp(), values - values[:, :1], rank / max(count - 1, 1), rank == 0], 2)
        normed = layer_norm(raw, (FEATURES,), features.scale, features.bias, FEATURE_EPS)
        features.out[rows] = pad(normed, (0, ROW_ALIGNMENT - FEATURES)).flatten(1)


def attended(qkv: Tensor, bias: Tensor, candidates: int, heads: int) -> Tensor:
    """For the rows after the anchor."""
    nodes, most = len(qkv) * candidates, round((len(bias) // heads) ** 0.5)
    q, k, v = qkv.reshape(nodes, 3, heads, -1).permute(1, 2, 0, 3)
    scores = q @ k.mT * q.shape[2] ** -0.5 + bias.view(heads, most, most)[:, :nodes, :nodes]
    return (scores.softmax(2) @ v).transpose(0, 1).reshape(len(qkv), -1)


def scores_after(token: int, row: int, lattice: Lattice) -> Tensor:
    ids, rank = lattice.candidates.ids, lattice.first.shape[1]
    query = lattice.first[row - 1]
    if lattice.candidates.slots[row, 0]:
        query = lattice.outgoing[row - 1].view(-1, rank)[int((ids[row - 1] == token).int().argmax())]
    if lattice.gate is not None:
        query = query * lattice.gate[row]
    scores = lattice.incoming[row].view(-1, rank) @ query
    return scores + lattice.candidates.logits[row] if lattice.adds_logits else scores

"""DeepSeek-V4's attention: one vector per position, a window of them, and entries that pool earlier blocks."""

import math

import torch
from torch import Tensor

from runtime.backends.ops import Compressor, Index, RopeAngles, SharedAttentionArgs
from runtime.backends.reference.attention import as_heads


def history(start: int, first: int, x: Tensor, ring: Tensor) -> Tensor:
    """The rows from position `start` on. Those from `first` on are x, and those before position 0 are zero."""
    earlier = torch.arange(start, first)
    return torch.cat([torch.where(earlier[:, None] < 0, 0, ring[earlier % len(ring)]), x])


def compress(first: int, x: Tensor, how: Compressor) -> None:
    ratio, size = how.ratio, how.entries.shape[1]
    rows = history(first - how.reach, first, x, how.ring)
    for block in range(first // ratio, (first + len(x)) // ratio):
        last = (block + 1) * ratio - 1 - first
        values, scores = rows[last + 1 :][: how.reach].view(-1, ratio, 2, how.overlap, size).unbind(2)
        scores = scores + how.ape.view(ratio, -1, size)
        own = range(how.overlap)[-1 - bool(block) :]  # each block gives its own run of features
        values, scores = (torch.cat([y[part, :, part] for part in own]) for y in (values, scores))
        pooled = (values * scores.softmax(0)).sum(0, keepdim=True)
        angles = RopeAngles(how.angles.cos[last:], how.angles.sin[last:])
        how.entries[block] = as_heads(pooled, size, how.norm, angles).flatten()


def best_entries(position: int, q: Tensor, weights: Tensor, index: Index) -> Tensor:
    keys = index.keys[: (position + 1) // index.ratio].float()
    scores = weights @ (q.view(len(weights), -1) @ keys.T).relu()
    return scores.argsort(descending=True, stable=True)[: index.chosen.shape[1]].sort().values


def attend(position: int, end: int, row: int, q: Tensor, how: SharedAttentionArgs) -> Tensor:
    seen = torch.arange(max(position + 1 - how.mask.window, 0), position + 1 if how.mask.causal else end)
    keys = how.window[seen % len(how.window)]
    if how.entries is not None:
        visible = (position + 1) // how.ratio
        picked = torch.arange(visible) if how.chosen is None else how.chosen[row, :visible]
        keys = torch.cat([keys, how.entries[picked]])
    scores = q.view(len(how.sinks), -1) @ keys.float().T / math.sqrt(keys.shape[1])
    return (torch.cat([scores, how.sinks[:, None]], 1).softmax(1)[:, :-1] @ keys.float()).flatten()

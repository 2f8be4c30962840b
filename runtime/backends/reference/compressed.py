"""DeepSeek-V4's attention: one vector per position, a window of them, and entries that pool earlier blocks."""

import math

import torch
from torch import Tensor

from longdraft.runtime.backends.batch_table import SpanRecord
from longdraft.runtime.backends.cache_types import CACHE_BLOCK, CACHE_TYPES
from longdraft.runtime.backends.ops import Compressor, Index, RopeAngles, SharedAttentionArgs, vector_size
from longdraft.runtime.backends.reference.attention import as_heads, quantized_by_peak
from longdraft.runtime.backends.sizes import PAGE


def history(start: int, first: int, x: Tensor, ring: Tensor) -> Tensor:
    """The rows from position `start` on. Those from `first` on are x, and those before position 0 are zero."""
    earlier = torch.arange(start, first)
    return torch.cat([torch.where(earlier[:, None] < 0, 0, ring[earlier % len(ring)]), x])


def entry_rows(pages: Tensor, count: int, ratio: int) -> Tensor:
    """The rows of a paged matrix that hold a sequence's first entries."""
    entries, per_page = torch.arange(count), PAGE // ratio
    return pages[entries // per_page].long() * per_page + entries % per_page


def compress(span: SpanRecord, pages: Tensor, x: Tensor, how: Compressor) -> None:
    """x has the span's rows."""
    first, ratio, size = span.position, how.ratio, how.entries.shape[1]
    rows = history(first - how.reach, first, x, how.ring[span.slot])
    places = entry_rows(pages, (first + len(x)) // ratio, ratio)
    for block in range(first // ratio, len(places)):
        last = (block + 1) * ratio - 1 - first
        values, scores = rows[last + 1 :][: how.reach].view(-1, ratio, 2, how.overlap, size).unbind(2)
        scores = scores + how.ape.view(ratio, -1, size)
        # Each block gives its own run of features. The first entry has no block before it.
        parts = range(how.overlap) if block else [how.overlap - 1]
        values, scores = (torch.cat([y[part, :, part] for part in parts]) for y in (values, scores))
        pooled = (values * scores.softmax(0)).sum(0, keepdim=True)
        angles = RopeAngles(how.angles.cos[span.first_row + last :], how.angles.sin[span.first_row + last :])
        how.entries[places[block]] = as_heads(pooled, size, how.norm, angles).flatten()


def best_entries(position: int, pages: Tensor, q: Tensor, weights: Tensor, index: Index) -> Tensor:
    places = entry_rows(pages, (position + 1) // index.ratio, index.ratio)
    scores = weights @ (q.view(len(weights), -1) @ index.keys[places].float().T).relu()
    return places[scores.argsort(descending=True, stable=True)[: index.chosen.shape[1]].sort().values]


def as_stored(vectors: Tensor, entries: Tensor) -> Tensor:
    """Rows for `entries`."""
    if entries.dtype != torch.int8:
        return vectors.to(entries.dtype)
    levels, steps = quantized_by_peak(vectors.unflatten(1, (-1, CACHE_BLOCK)), CACHE_TYPES["q8_0"])
    rows = torch.cat([levels.flatten(1).to(torch.int8), steps.flatten(1).half().view(torch.int8)], 1)
    return torch.nn.functional.pad(rows, (0, entries.shape[1] - rows.shape[1]))


def as_floats(rows: Tensor) -> Tensor:
    if rows.dtype != torch.int8:
        return rows.float()
    size = vector_size(rows)
    steps = rows[:, size : size + 2 * size // CACHE_BLOCK].view(torch.float16)
    return rows[:, :size] * steps.float().repeat_interleave(CACHE_BLOCK, 1)


def attend(span: SpanRecord, row: int, pages: Tensor, q: Tensor, how: SharedAttentionArgs) -> Tensor:
    position, window = span.position + row - span.first_row, how.ring[0 if how.window is None else span.slot]
    end = position + 1 if how.mask.causal else span.position + span.rows
    keys = window[torch.arange(max(position + 1 - how.mask.window, 0), end) % len(window)]
    if how.entries is not None:
        visible = (position + 1) // how.ratio
        places = entry_rows(pages, visible, how.ratio)
        if how.chosen is not None:
            blocks = how.chosen[row, : visible // how.block]
            in_blocks = blocks[:, None] * how.block + torch.arange(how.block)
            places = torch.cat([in_blocks.flatten(), places[visible - visible % how.block :]])
        keys = torch.cat([as_floats(keys), as_floats(how.entries[places])])
    scores = q.view(len(how.sinks), -1) @ keys[:, how.value_only :].float().T / math.sqrt(how.key_size)
    return (torch.cat([scores, how.sinks[:, None]], 1).softmax(1)[:, :-1] @ keys[:, : how.value_size].float()).flatten()

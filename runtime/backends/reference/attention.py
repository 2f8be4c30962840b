"""Attention through a cache of keys and values."""

import math

import torch
from torch import Tensor

from longdraft.runtime.backends.batch_table import SpanRecord
from longdraft.runtime.backends.cache_types import FIRST_EXACT, FP8_LARGEST, CacheType
from longdraft.runtime.backends.ops import AttentionArgs, AttentionMask, ExactTokens, KvCache, Norm, RopeAngles
from longdraft.runtime.backends.sizes import PAGE, ceil_div

_FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f8_e4m3": torch.float8_e4m3fn}


def rms(x: Tensor, scale: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * scale


def as_heads(x: Tensor, size: int, norm: Norm | None = None, angles: RopeAngles | None = None) -> Tensor:
    """[head, row, feature], normed and then turned."""
    x = x.unflatten(1, (-1, size)).transpose(0, 1)
    x = rms(x, norm.scale, norm.eps) if norm else x
    if angles is None:
        return x
    cos, sin = angles.cos[: x.shape[1]], angles.sin[: x.shape[1]]
    kept, last = x.split([size - cos.shape[1], cos.shape[1]], -1)
    return torch.cat([kept, last * cos + last[..., torch.arange(cos.shape[1]) ^ 1] * sin], -1)


def unseen(first: int, end: int, mask: AttentionMask) -> Tensor:
    """[row, position]"""
    distance = torch.arange(first, end)[:, None] - torch.arange(end)
    return (distance >= mask.window) | (distance < 0) & mask.causal | (torch.arange(end) < mask.first)


def _hadamard(x: Tensor, kind: CacheType) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < kind.mixed_features(x.shape[-1]):
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]]) / math.sqrt(2), matrix)
    return (x.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)


def _mixed(x: Tensor, kind: CacheType) -> Tensor:
    return _hadamard(x * torch.tensor(kind.signs(x.shape[-1])), kind)


def _unmixed(x: Tensor, kind: CacheType) -> Tensor:
    return _hadamard(x, kind) * torch.tensor(kind.signs(x.shape[-1]))


def _nearest_level(ratio: Tensor, kind: CacheType) -> Tensor:
    if not kind.table:
        return ratio.nan_to_num().round().clamp(kind.levels[0], kind.levels[-1])
    codes = torch.bucketize(ratio.contiguous(), torch.tensor(kind.thresholds))
    return torch.tensor(kind.levels, dtype=torch.float32)[codes]


def rounded(x: Tensor, kind: CacheType) -> Tensor:
    """What the cache gives back for mixed heads."""
    if not kind.quantized:
        largest = FP8_LARGEST if kind.bits == 8 else math.inf
        return x.clamp(-largest, largest).to(_FLOAT_TYPES[kind.name]).float()
    blocks = x.unflatten(-1, (-1, kind.block(x.shape[-1])))
    if kind.rule == "norm":
        deviation = blocks.square().mean(-1, keepdim=True).sqrt()
        levels = _nearest_level(blocks / deviation * kind.table_deviation, kind)
        step = (blocks.norm(dim=-1, keepdim=True) / levels.norm(dim=-1, keepdim=True)).half().float()
        return (levels * step).flatten(-2)
    if kind.rule == "range":
        least, greatest = blocks.aminmax(dim=-1, keepdim=True)
        step, least = ((greatest - least) / kind.levels[-1]).half().float(), least.half().float()
        return (_nearest_level((blocks - least) / step, kind) * step + least).flatten(-2)
    levels, step = quantized_by_peak(blocks, kind)
    return (levels * step).flatten(-2)


def quantized_by_peak(blocks: Tensor, kind: CacheType) -> tuple[Tensor, Tensor]:
    """Each number's level, and each block's step."""
    step = (blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / kind.levels[0]).half().float()
    return _nearest_level(blocks / step, kind), step


def store(slots: Tensor, positions: Tensor, pages: Tensor, k: Tensor, v: Tensor, how: AttentionArgs) -> None:
    """Each row has its slot, its position, and the page that holds it."""
    cache, size = how.cache, how.cache.head_size
    keys = _mixed(as_heads(k, size, how.k_norm, how.angles), cache.keys.type).transpose(0, 1)
    values = _mixed(as_heads(v, size), cache.values.type).transpose(0, 1)
    for place, x in ((cache.keys, keys), (cache.values, values)):
        place.data[0][pages, :, positions % PAGE] = rounded(x, place.type)
    if exact := cache.exact:
        exact.fresh[: len(k)] = rows = torch.cat([keys, values], 1).flatten(1).half()
        is_first = positions < FIRST_EXACT
        exact.first[slots[is_first], positions[is_first]] = rows[is_first]


def as_queries(q: Tensor, how: AttentionArgs) -> Tensor:
    return _mixed(as_heads(q, how.cache.head_size, how.q_norm, how.angles), how.cache.keys.type)


def _exact_copies(span: SpanRecord, cache: KvCache, exact: ExactTokens) -> Tensor:
    """[keys or values, head, position, feature]. Positions that no query reads from here hold other tokens."""
    earlier = exact.ring[span.slot, torch.arange(span.position) % exact.ring.shape[1]]
    rows = torch.cat([earlier, exact.fresh[span.first_row :][: span.rows]])
    rows[:FIRST_EXACT] = exact.first[span.slot, : len(rows)]
    return rows.float().unflatten(1, (2, cache.heads, -1)).permute(1, 2, 0, 3)


def attend(span: SpanRecord, queries: Tensor, pages: Tensor, how: AttentionArgs) -> Tensor:
    """For one span, whose sequence has these pages."""
    cache, end = how.cache, span.position + span.rows

    def for_each_query_head(x: Tensor) -> Tensor:
        return x[:, :end].repeat_interleave(len(queries) // cache.heads, 0)

    keys, values = (
        for_each_query_head(place.data[0][pages[: ceil_div(end, PAGE)]].transpose(0, 1).flatten(1, 2))
        for place in (cache.keys, cache.values)
    )
    scores = queries @ keys.mT
    if cache.exact:
        exact_keys, exact_values = map(for_each_query_head, _exact_copies(span, cache, cache.exact))
        distance = torch.arange(span.position, end)[:, None] - torch.arange(end)
        is_exact = (distance < cache.exact.tail) | (torch.arange(end) < FIRST_EXACT)
        scores = torch.where(is_exact, queries @ exact_keys.mT, scores)
    scores = (scores / math.sqrt(cache.head_size)).masked_fill(unseen(span.position, end, how.mask), -math.inf)
    if how.sinks is not None:
        scores = torch.cat([scores, how.sinks[:, None, None].expand(-1, scores.shape[1], 1)], 2)
    weights = scores.softmax(-1)[..., :end]
    if cache.exact:
        output = (weights * ~is_exact) @ values + (weights * is_exact) @ exact_values
    else:
        output = weights @ values
    return _unmixed(output, cache.values.type).transpose(0, 1).flatten(1)

"""Attention through a cache of keys and values."""

import math

import torch
from torch import Tensor

from runtime.backends.cache_types import CACHE_BLOCK, CacheType
from runtime.backends.ops import AttentionArgs, AttentionMask, Norm, RopeAngles, Store
from runtime.backends.sizes import PAGE, ceil_div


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


def _rounded(x: Tensor, kind: CacheType) -> Tensor:
    if not kind.quantized:
        return x.half().float() if kind.bits == 16 else x
    blocks, lowest = x.unflatten(-1, (-1, CACHE_BLOCK)), -(2 ** (kind.bits - 1))
    step = (blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / lowest).half().float()
    return ((blocks / step).nan_to_num().round().clamp(lowest, -lowest - 1) * step).flatten(-2)


def store(positions: Tensor, pages: Tensor, k: Tensor, v: Tensor, how: AttentionArgs) -> None:
    """Each row has its position, and the page that holds it."""
    cache, size = how.cache, how.cache.head_size
    for place, x in ((cache.keys, as_heads(k, size, how.k_norm, how.angles)), (cache.values, as_heads(v, size))):
        place.data[0][pages, :, positions % PAGE] = _rounded(_hadamard(x, place.type), place.type).transpose(0, 1)


def as_queries(q: Tensor, how: AttentionArgs) -> Tensor:
    return _hadamard(as_heads(q, how.cache.head_size, how.q_norm, how.angles), how.cache.keys.type)


def attend(first: int, queries: Tensor, pages: Tensor, how: AttentionArgs) -> Tensor:
    """For one span, whose sequence has these pages."""
    cache, end = how.cache, first + queries.shape[1]

    def in_order(place: Store) -> Tensor:
        by_head = place.data[0][pages[: ceil_div(end, PAGE)]].transpose(0, 1).flatten(1, 2)
        return by_head[:, :end].repeat_interleave(len(queries) // cache.heads, 0)

    scores = queries @ in_order(cache.keys).mT / math.sqrt(cache.head_size)
    scores = scores.masked_fill(unseen(first, end, how.mask), -math.inf)
    if how.sinks is not None:
        scores = torch.cat([scores, how.sinks[:, None, None].expand(-1, scores.shape[1], 1)], 2)
    weights = scores.softmax(-1)[..., :end]
    return _hadamard(weights @ in_order(cache.values), cache.values.type).transpose(0, 1).flatten(1)

"""Attention through a cache of keys and values."""

import math

import torch
from torch import Tensor

from runtime.backends.cache_types import CACHE_BLOCK, CacheType
from runtime.backends.ops import AttentionArgs, AttentionMask, Norm, RopeAngles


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
    return (distance >= mask.window) | (distance < 0) & mask.causal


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


def store(first: int, k: Tensor, v: Tensor, how: AttentionArgs) -> None:
    cache, size = how.cache, how.cache.head_size
    for place, x in ((cache.keys, as_heads(k, size, how.k_norm, how.angles)), (cache.values, as_heads(v, size))):
        place.data[0][:, first : first + len(k)] = _rounded(_hadamard(x, place.type), place.type)


def attend(first: int, q: Tensor, how: AttentionArgs) -> Tensor:
    cache, end = how.cache, first + len(q)
    queries = _hadamard(as_heads(q, cache.head_size, how.q_norm, how.angles), cache.keys.type)
    sharing = len(queries) // cache.heads
    keys, values = (x.data[0][:, :end].repeat_interleave(sharing, 0) for x in (cache.keys, cache.values))
    scores = (queries @ keys.mT / math.sqrt(cache.head_size)).masked_fill(unseen(first, end, how.mask), -math.inf)
    return _hadamard(scores.softmax(-1) @ values, cache.values.type).transpose(0, 1).flatten(1)

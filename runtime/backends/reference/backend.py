"""The reference back end. It is slow, and its library products don't give the same bits at every step width."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gguf_loader.header import StoredTensor
from runtime.backends.backend import Backend, Step
from runtime.backends.cache_types import CACHE_BLOCK, CacheType
from runtime.backends.ops import Gated, KvCache, Normed, Rotation, Source, Span, Target, Weight
from runtime.backends.reference.sample import pick_token
from runtime.backends.sampling_rule import SETTINGS


def _mixed(x: Tensor, kind: CacheType) -> Tensor:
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


class ReferenceOps:
    def embed(self, span: Span, tokens: Tensor, table: Weight, out: Tensor) -> None:
        first, live = span.state.tolist()
        out[:live] = table.data[0][tokens[first : first + live]]

    def rotation(self, span: Span, turns: Tensor, magnitude: float, out: Rotation) -> None:
        first, live = span.state.tolist()
        angles = torch.arange(first, first + live)[:, None] * turns * math.tau
        scale = torch.where(turns == 0, 1, magnitude)
        out.cos[:live], out.sin[:live] = angles.cos() * scale, angles.sin() * scale

    def linear(self, span: Span, source: Source, targets: Sequence[Target], add: bool = False) -> None:
        _, live = span.state.tolist()
        x = source.x[:live]
        if isinstance(source, Normed):
            x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + source.eps) * source.scale
        elif isinstance(source, Gated):
            x = x * torch.nn.functional.silu(source.gate[:live])
        for weight, out in targets:
            out[:live] = x @ weight.data[0].T + (out[:live] if add else 0)

    def attend(self, span: Span, q: Tensor, k: Tensor, v: Tensor, turn: Rotation, cache: KvCache, out: Tensor) -> None:
        first, live = span.state.tolist()
        end = first + live

        def heads(x: Tensor) -> Tensor:
            return x[:live].unflatten(1, (-1, cache.head_size)).transpose(0, 1)

        def turned(x: Tensor) -> Tensor:
            return x * turn.cos[:live] + x[..., torch.arange(cache.head_size) ^ 1] * turn.sin[:live]

        key_type, value_type = cache.keys.type, cache.values.type
        cache.keys.data[0][:, first:end] = _rounded(_mixed(turned(heads(k)), key_type), key_type)
        cache.values.data[0][:, first:end] = _rounded(_mixed(heads(v), value_type), value_type)
        sharing = q.shape[1] // k.shape[1]
        keys, values = (x.data[0][:, :end].repeat_interleave(sharing, 0) for x in (cache.keys, cache.values))
        scores = _mixed(turned(heads(q)), key_type) @ keys.mT / math.sqrt(cache.head_size)
        future = torch.arange(end) > torch.arange(first, end)[:, None]
        out[:live] = (
            _mixed(scores.masked_fill(future, -math.inf).softmax(-1) @ values, value_type).transpose(0, 1).flatten(1)
        )

    def take_rows(self, span: Span, whole: Span, x: Tensor, out: Tensor) -> None:
        first, live = span.state.tolist()
        out[:live] = x[first - int(whole.state[0]) :][:live]

    def sample(self, span: Span, logits: Tensor, tokens: Tensor, settings: Tensor, picks: Tensor) -> None:
        first, live = span.state.tolist()
        for row in range(live):
            history = tokens[: first + row + 1].numpy()
            token, probability = pick_token(logits[row].numpy(), history, settings.numpy().view(SETTINGS)[0])
            picks.numpy()[row] = token, np.float32(probability).view(np.int32)


class ReferenceBackend(Backend):
    name = "reference"
    description = "reference (plain torch, float32)"
    device = torch.device("cpu")
    ops = ReferenceOps()
    captures = False

    def __init__(self, threads: int | None = None) -> None:
        if threads:
            torch.set_num_threads(threads)

    def load(self, tensor: StoredTensor) -> Weight:
        return Weight(
            tensor.name, tensor.type, tensor.rows, tensor.shape[-1], (torch.from_numpy(tensor.read_floats()),)
        )

    def _cache_memory(self, kind: CacheType, heads: int, head_size: int, capacity: int) -> tuple[Tensor, ...]:
        return (torch.empty(heads, capacity, head_size),)

    def capture(self, step: Step) -> Step:
        return step

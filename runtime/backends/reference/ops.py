"""Each op in plain torch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from runtime.backends.ops import (
    AttentionArgs,
    Batch,
    Compressor,
    DeltaRule,
    Experts,
    Glu,
    Index,
    Norm,
    Normed,
    Projection,
    RopeAngles,
    Routing,
    RoutingRule,
    SamplerBuffers,
    SharedAttentionArgs,
    SigmoidGated,
    Source,
    StreamMix,
    Weight,
)
from runtime.backends.reference import attention, compressed
from runtime.backends.reference.attention import as_heads, rms
from runtime.backends.reference.compressed import history
from runtime.backends.reference.sample import pick_token
from runtime.backends.sampling_rule import SETTINGS
from runtime.backends.sizes import SMALLEST_SCORE_SUM, STREAMS


def _rows(batch: Batch) -> list[int]:
    return batch.table.tolist()[:2]


def _value(source: Source, live: int) -> Tensor:
    x = source.x[:live]
    if isinstance(source, Normed):
        return rms(x, source.scale, source.eps)
    if isinstance(source, SigmoidGated):
        return x * source.gate[:live].sigmoid()
    if isinstance(source, Glu):
        if norm := source.head_norm:
            x = rms(x.unflatten(1, (-1, len(norm.scale))), norm.scale, norm.eps).flatten(1)
        share = 1 if source.share is None else source.share[:live].sigmoid()
        return x.clamp(-source.limit, source.limit) * silu(source.gate[:live].clamp(max=source.limit)) * share
    return x


def _stacked_linear(x: Tensor, stack: Weight, index: int) -> Tensor:
    bias = None if stack.bias is None else stack.bias[index]
    return torch.nn.functional.linear(x, stack.data[0][index], bias)


def _stream_weights(mix: StreamMix, live: int, part: int) -> Tensor:
    own = slice(STREAMS * part, STREAMS * (part + 1) if part < 2 else None)
    return mix.mixes[:live, own] * mix.scale[part] + mix.base[own]


class ReferenceOps:
    def embed(self, batch: Batch, tokens: Tensor, table: Weight, out: Tensor) -> None:
        first, live = _rows(batch)
        out[:live] = table.data[0][tokens[first : first + live]]

    def rotation(self, batch: Batch, frequencies: Tensor, magnitude: float, out: RopeAngles, block: int = 1) -> None:
        first, live = _rows(batch)
        angles = (torch.arange(first, first + live) // block * block)[:, None] * frequencies * math.tau
        scale = torch.where(frequencies == 0, 1, magnitude)
        out.cos[:live], out.sin[:live] = angles.cos() * scale, angles.sin() * scale

    def linear(self, batch: Batch, source: Source, targets: Sequence[Projection], add: bool = False) -> None:
        _, live = _rows(batch)
        x = _value(source, live)
        for weight, out in targets:
            out[:live] = torch.nn.functional.linear(x, weight.data[0], weight.bias) + (out[:live] if add else 0)

    def linear_groups(self, batch: Batch, x: Tensor, stack: Weight, out: Tensor) -> None:
        _, live = _rows(batch)
        groups = x[:live].split(stack.columns, 1)
        out[:live] = torch.cat([_stacked_linear(group, stack, index) for index, group in enumerate(groups)], 1)

    def per_head(
        self,
        batch: Batch,
        x: Tensor,
        size: int,
        out: Tensor,
        norm: Norm | None = None,
        angles: RopeAngles | None = None,
    ) -> None:
        _, live = _rows(batch)
        out[:live] = as_heads(x[:live], size, norm, angles).transpose(0, 1).flatten(1)

    def store(self, batch: Batch, k: Tensor, v: Tensor, how: AttentionArgs) -> None:
        first, live = _rows(batch)
        attention.store(first, k[:live], v[:live], how)

    def attend(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, how: AttentionArgs, out: Tensor) -> None:
        first, live = _rows(batch)
        self.store(batch, k, v, how)
        out[:live] = attention.attend(first, q[:live], how)

    def route(self, batch: Batch, logits: Tensor, rule: RoutingRule, out: Routing) -> None:
        (first, live), used = _rows(batch), out.experts.shape[1]
        logits = logits[:live]
        scores = logits.softmax(1) if rule.softmax else softplus(logits).sqrt()
        ranked = logits if rule.softmax else scores
        if rule.bias is not None:
            ranked = scores + rule.bias
        chosen = ranked.argsort(dim=1, descending=True, stable=True)[:, :used]
        if rule.table:
            table, tokens = rule.table
            chosen = table.view(-1, used)[tokens[first : first + live]].long()
        weights = scores.gather(1, chosen)
        if rule.normalized and rule.softmax:
            weights = logits.gather(1, chosen).softmax(1)  # the same ratios, even where the scores round to zero
        elif rule.normalized:
            weights = weights / weights.sum(1, keepdim=True).clamp(min=SMALLEST_SCORE_SUM)
        out.experts[:live] = chosen
        out.weights[:live] = weights * rule.scale

    def experts(self, batch: Batch, source: Normed, routing: Routing, experts: Experts, out: Tensor, add: bool) -> None:
        _, live = _rows(batch)
        x = _value(source, live)
        total = out[:live].clone() if add else torch.zeros_like(out[:live])
        for index in routing.experts[:live].unique().tolist():
            rows, ranks = (routing.experts[:live] == index).nonzero().T
            gate, up = (_stacked_linear(x[rows], stack, index) for stack in (experts.gate, experts.up))
            result = _stacked_linear(_value(Glu(up, gate, experts.limit), len(rows)), experts.down, index)
            total.index_add_(0, rows, result * routing.weights[rows, ranks, None])
        out[:live] = total

    def delta_rule(self, batch: Batch, x: Tensor, rule: DeltaRule, out: Tensor) -> None:
        first, live, state_at, state_until = batch.table.tolist()
        size, heads = rule.head_size, rule.value_heads
        inputs = history(state_at - rule.steps + 1, first, x[:live], rule.ring)
        saved = rule.state.view(heads, size, size)
        state, key_head = saved.clone() if state_at else torch.zeros_like(saved), torch.arange(heads) % rule.key_heads
        for position in range(state_at, first + live):
            recent = inputs[position - state_at :][: rule.steps]
            mixed = silu((recent[:, : rule.channels] * rule.conv_weights.view(rule.steps, -1)).sum(0))
            q, k, v = mixed.view(-1, size).split([rule.key_heads, rule.key_heads, heads])
            q, k = (y[key_head] * torch.rsqrt(y[key_head].square().sum(1, keepdim=True) + rule.eps) for y in (q, k))
            beta, alpha = recent[-1, rule.channels :].view(2, -1)[:, :heads]
            state = state * (rule.decay * softplus(alpha + rule.decay_bias)).exp()[:, None, None]
            change = beta.sigmoid()[:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
            state = state + k[:, :, None] * change[:, None, :]
            if position >= first:
                out[position - first] = torch.einsum("hk,hkv->hv", q, state).flatten() / math.sqrt(size)
            if position + 1 == state_until:
                saved.copy_(state)
        self.remember(batch, x, rule.ring)

    def merge_streams(self, batch: Batch, x: Tensor, mix: StreamMix | None, out: Tensor) -> None:
        _, live = _rows(batch)
        shares = (_stream_weights(mix, live, 0).sigmoid() + mix.eps)[..., None] if mix else 1 / STREAMS
        out[:live] = (x[:live].unflatten(1, (STREAMS, -1)) * shares).sum(1)

    def spread_streams(self, batch: Batch, y: Tensor, mix: StreamMix, x: Tensor) -> None:
        _, live = _rows(batch)
        matrix = _stream_weights(mix, live, 2).unflatten(1, (STREAMS, -1)).softmax(2) + mix.eps
        for axis in ([2, 1] * mix.rounds)[1:]:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + mix.eps)
        added = 2 * _stream_weights(mix, live, 1).sigmoid()[..., None] * y[:live, None]
        x[:live] = (matrix.mT @ x[:live].unflatten(1, (STREAMS, -1)) + added).flatten(1)

    def compress(self, batch: Batch, x: Tensor, how: Compressor) -> None:
        first, live = _rows(batch)
        compressed.compress(first, x[:live], how)

    def choose_entries(self, batch: Batch, q: Tensor, weights: Tensor, index: Index) -> None:
        first, live = _rows(batch)
        for row in range(live):
            best = compressed.best_entries(first + row, q[row], weights[row], index)
            index.chosen[row, : len(best)] = best

    def attend_shared(self, batch: Batch, q: Tensor, how: SharedAttentionArgs, out: Tensor) -> None:
        first, live = _rows(batch)
        for row in range(live):
            out[row] = compressed.attend(first + row, first + live, row, q[row], how)

    def scatter(self, batch: Batch, x: Tensor, columns: Tensor, out: Tensor) -> None:
        _, live = _rows(batch)
        out[:live, columns] = x[:live]

    def remember(self, batch: Batch, x: Tensor, ring: Tensor) -> None:
        first, live = _rows(batch)
        rows = torch.arange(live)[-len(ring) :]
        ring[(first + rows) % len(ring)] = x[rows].to(ring.dtype)

    def take_rows(self, batch: Batch, whole: Batch, x: Tensor, out: Tensor) -> None:
        first, live = _rows(batch)
        out[:live] = x[first - int(whole.table[0]) :][:live]

    def sample(self, batch: Batch, logits: Tensor, tokens: Tensor, how: SamplerBuffers, picks: Tensor) -> None:
        first, live = _rows(batch)
        for row in range(live):
            earlier, rule = tokens[: first + row + 1].numpy(), how.settings.numpy().view(SETTINGS)[0]
            token, probability = pick_token(
                logits[row].numpy(), earlier, rule, how.masks[row].numpy(), how.logit_offsets[row].numpy()
            )
            picks.numpy()[row] = token, np.float32(probability).view(np.int32)

    def extend(self, batch: Batch, picks: Tensor, confidence: Tensor | None, tokens: Tensor, draft: Tensor) -> None:
        (first, live), chances = _rows(batch), draft.view(torch.float32)[1::2]
        token, chance = (
            picks[0, 0],
            picks.view(torch.float32)[0, 1] if confidence is None else confidence[0, 0].sigmoid(),
        )
        if live and token >= 0 and chance >= chances[0]:
            batch.table[0] += 1
            draft[0] += 1
            tokens[first + 1] = draft[2 * draft[0]] = token
            chances[draft[0]] = chance
        else:
            batch.table[1] = 0

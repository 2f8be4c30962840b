"""Each op in plain torch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from runtime.backends.ops import (
    AttentionArgs,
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
    Span,
    StreamMix,
    Weight,
)
from runtime.backends.reference import attention, compressed
from runtime.backends.reference.attention import as_heads, rms
from runtime.backends.reference.compressed import history
from runtime.backends.reference.sample import pick_token
from runtime.backends.sampling_rule import SETTINGS
from runtime.backends.sizes import SMALLEST_SCORE_SUM, STREAMS


def _rows(span: Span) -> list[int]:
    return span.state.tolist()[:2]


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
    def embed(self, span: Span, tokens: Tensor, table: Weight, out: Tensor) -> None:
        first, live = _rows(span)
        out[:live] = table.data[0][tokens[first : first + live]]

    def rotation(self, span: Span, frequencies: Tensor, magnitude: float, out: RopeAngles, block: int = 1) -> None:
        first, live = _rows(span)
        angles = (torch.arange(first, first + live) // block * block)[:, None] * frequencies * math.tau
        scale = torch.where(frequencies == 0, 1, magnitude)
        out.cos[:live], out.sin[:live] = angles.cos() * scale, angles.sin() * scale

    def linear(self, span: Span, source: Source, targets: Sequence[Projection], add: bool = False) -> None:
        _, live = _rows(span)
        x = _value(source, live)
        for weight, out in targets:
            out[:live] = torch.nn.functional.linear(x, weight.data[0], weight.bias) + (out[:live] if add else 0)

    def linear_groups(self, span: Span, x: Tensor, stack: Weight, out: Tensor) -> None:
        _, live = _rows(span)
        groups = x[:live].split(stack.columns, 1)
        out[:live] = torch.cat([_stacked_linear(group, stack, index) for index, group in enumerate(groups)], 1)

    def per_head(
        self, span: Span, x: Tensor, size: int, out: Tensor, norm: Norm | None = None, angles: RopeAngles | None = None
    ) -> None:
        _, live = _rows(span)
        out[:live] = as_heads(x[:live], size, norm, angles).transpose(0, 1).flatten(1)

    def store(self, span: Span, k: Tensor, v: Tensor, how: AttentionArgs) -> None:
        first, live = _rows(span)
        attention.store(first, k[:live], v[:live], how)

    def attend(self, span: Span, q: Tensor, k: Tensor, v: Tensor, how: AttentionArgs, out: Tensor) -> None:
        first, live = _rows(span)
        self.store(span, k, v, how)
        out[:live] = attention.attend(first, q[:live], how)

    def route(self, span: Span, logits: Tensor, rule: RoutingRule, out: Routing) -> None:
        (first, live), used = _rows(span), out.experts.shape[1]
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

    def experts(self, span: Span, source: Normed, routing: Routing, experts: Experts, out: Tensor, add: bool) -> None:
        _, live = _rows(span)
        x = _value(source, live)
        total = out[:live].clone() if add else torch.zeros_like(out[:live])
        for index in routing.experts[:live].unique().tolist():
            rows, ranks = (routing.experts[:live] == index).nonzero().T
            gate, up = (_stacked_linear(x[rows], stack, index) for stack in (experts.gate, experts.up))
            result = _stacked_linear(_value(Glu(up, gate, experts.limit), len(rows)), experts.down, index)
            total.index_add_(0, rows, result * routing.weights[rows, ranks, None])
        out[:live] = total

    def delta_rule(self, span: Span, x: Tensor, rule: DeltaRule, out: Tensor) -> None:
        first, live, state_at, state_until = span.state.tolist()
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
        self.remember(span, x, rule.ring)

    def merge_streams(self, span: Span, x: Tensor, mix: StreamMix | None, out: Tensor) -> None:
        _, live = _rows(span)
        shares = (_stream_weights(mix, live, 0).sigmoid() + mix.eps)[..., None] if mix else 1 / STREAMS
        out[:live] = (x[:live].unflatten(1, (STREAMS, -1)) * shares).sum(1)

    def spread_streams(self, span: Span, y: Tensor, mix: StreamMix, x: Tensor) -> None:
        _, live = _rows(span)
        matrix = _stream_weights(mix, live, 2).unflatten(1, (STREAMS, -1)).softmax(2) + mix.eps
        for axis in ([2, 1] * mix.rounds)[1:]:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + mix.eps)
        added = 2 * _stream_weights(mix, live, 1).sigmoid()[..., None] * y[:live, None]
        x[:live] = (matrix.mT @ x[:live].unflatten(1, (STREAMS, -1)) + added).flatten(1)

    def compress(self, span: Span, x: Tensor, how: Compressor) -> None:
        first, live = _rows(span)
        compressed.compress(first, x[:live], how)

    def choose_entries(self, span: Span, q: Tensor, weights: Tensor, index: Index) -> None:
        first, live = _rows(span)
        for row in range(live):
            best = compressed.best_entries(first + row, q[row], weights[row], index)
            index.chosen[row, : len(best)] = best

    def attend_shared(self, span: Span, q: Tensor, how: SharedAttentionArgs, out: Tensor) -> None:
        first, live = _rows(span)
        for row in range(live):
            out[row] = compressed.attend(first + row, first + live, row, q[row], how)

    def scatter(self, span: Span, x: Tensor, columns: Tensor, out: Tensor) -> None:
        _, live = _rows(span)
        out[:live, columns] = x[:live]

    def remember(self, span: Span, x: Tensor, ring: Tensor) -> None:
        first, live = _rows(span)
        rows = torch.arange(live)[-len(ring) :]
        ring[(first + rows) % len(ring)] = x[rows].to(ring.dtype)

    def take_rows(self, span: Span, whole: Span, x: Tensor, out: Tensor) -> None:
        first, live = _rows(span)
        out[:live] = x[first - int(whole.state[0]) :][:live]

    def sample(self, span: Span, logits: Tensor, tokens: Tensor, how: SamplerBuffers, picks: Tensor) -> None:
        first, live = _rows(span)
        for row in range(live):
            earlier, rule = tokens[: first + row + 1].numpy(), how.settings.numpy().view(SETTINGS)[0]
            token, probability = pick_token(
                logits[row].numpy(), earlier, rule, how.masks[row].numpy(), how.logit_offsets[row].numpy()
            )
            picks.numpy()[row] = token, np.float32(probability).view(np.int32)

    def extend(self, span: Span, picks: Tensor, confidence: Tensor | None, tokens: Tensor, draft: Tensor) -> None:
        (first, live), chances = _rows(span), draft.view(torch.float32)[1::2]
        token, chance = (
            picks[0, 0],
            picks.view(torch.float32)[0, 1] if confidence is None else confidence[0, 0].sigmoid(),
        )
        if live and token >= 0 and chance >= chances[0]:
            span.state[0] += 1
            draft[0] += 1
            tokens[first + 1] = draft[2 * draft[0]] = token
            chances[draft[0]] = chance
        else:
            span.state[1] = 0

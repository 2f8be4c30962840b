"""Each op in plain torch."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import gelu, silu, softplus

from longdraft.runtime.backends.batch_table import (
    HEADER_WORDS,
    LIVE_ROWS,
    ROW_WORDS,
    SPAN_COUNT,
    RowRecord,
    SpanRecord,
    decode_rows,
    decode_spans,
)
from longdraft.runtime.backends.ops import (
    OAI_SLOPE,
    SMALLEST_MATCH,
    AttentionArgs,
    Batch,
    Candidates,
    Compressor,
    DeltaRule,
    Experts,
    Glu,
    Index,
    Lattice,
    Norm,
    Normed,
    Projection,
    Rescale,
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
from longdraft.runtime.backends.reference import attention, compressed, lattice
from longdraft.runtime.backends.reference.attention import as_heads, rms
from longdraft.runtime.backends.reference.compressed import history
from longdraft.runtime.backends.reference.sample import pick_token
from longdraft.runtime.backends.sampling_rule import (
    DRAFT_HEADER_WORDS,
    DRAFT_LENGTH,
    DRAFT_LIMIT,
    DRAFT_LOWEST_CHANCE,
    DRAFT_TRIES,
    LARGEST_LOGIT,
    SETTINGS,
)
from longdraft.runtime.backends.sizes import PAGE, SMALLEST_SCORE_SUM, STREAMS


def _live(batch: Batch) -> int:
    return int(batch.table[LIVE_ROWS])


def _rows(batch: Batch) -> list[RowRecord]:
    return decode_rows(batch.table.tolist())


def _of_each_row(batch: Batch, field: str) -> Tensor:
    return torch.tensor([getattr(row, field) for row in _rows(batch)], dtype=torch.int64)


def _spans(batch: Batch) -> Iterator[tuple[SpanRecord, slice]]:
    """Each span, with its rows."""
    for span in decode_spans(batch.table.tolist()):
        yield span, slice(span.first_row, span.first_row + span.rows)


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
        x, gate = x.clamp(-source.limit, source.limit), source.gate[:live].clamp(max=source.limit)
        if source.activation == "swiglu_oai":
            return (x + 1) * gate * (OAI_SLOPE * gate).sigmoid() * share
        if source.activation == "relu":
            return x * gate.relu() * share
        return x * (silu(gate) if source.activation == "silu" else gelu(gate, approximate="tanh")) * share
    return x


def _stacked_linear(x: Tensor, stack: Weight, index: int) -> Tensor:
    bias = None if stack.bias is None else stack.bias[index]
    return torch.nn.functional.linear(x, stack.data[0][index], bias)


def _stream_weights(mix: StreamMix, live: int, part: int) -> Tensor:
    own = slice(STREAMS * part, STREAMS * (part + 1) if part < 2 else None)
    return mix.mixes[:live, own] * mix.scale[part] + mix.base[own]


def _recur(span: SpanRecord, x: Tensor, rule: DeltaRule, out: Tensor) -> None:
    size, heads = rule.head_size, rule.value_heads
    inputs = history(span.state_at - rule.steps + 1, span.position, x, rule.ring[span.slot])
    saved = rule.state[span.slot].view(heads, size, rule.value_size)
    state = saved.clone() if span.state_at else torch.zeros_like(saved)
    key_head = torch.arange(heads) // rule.key_run % rule.key_heads
    for position in range(span.state_at, span.position + span.rows):
        recent = inputs[position - span.state_at :][: rule.steps]
        mixed = (recent[:, : rule.channels] * rule.conv_weights.view(rule.steps, -1)).sum(0)
        mixed = silu(mixed + rule.mamba.conv_bias if rule.mamba else mixed)
        q, k = mixed[: 2 * rule.key_heads * size].view(2, -1, size)[:, key_head]
        v = mixed[2 * rule.key_heads * size :].view(heads, -1)
        beta, alpha = recent[-1, rule.channels :].view(2, -1)[:, :heads]
        time = softplus(alpha + rule.decay_bias)
        state = state * (rule.decay * time).exp()[:, None, None]
        if rule.mamba:
            change, skipped = time[:, None] * v, rule.mamba.skip[:, None] * v
        else:
            q, k = (y * torch.rsqrt(y.square().sum(1, keepdim=True) + rule.eps) for y in (q, k))
            q, skipped = q / math.sqrt(size), 0 * v
            change = beta.sigmoid()[:, None] * (v - torch.einsum("hk,hkv->hv", k, state))
        state = state + k[:, :, None] * change[:, None, :]
        if position >= span.position:
            out[position - span.position] = (torch.einsum("hk,hkv->hv", q, state) + skipped).flatten()
        if position + 1 == span.state_until:
            saved.copy_(state)


def _move_on(batch: Batch, index: int, row: RowRecord, token: int) -> None:
    moved = row._replace(token=token, position=row.position + 1, source=row.source + 1)
    batch.table[HEADER_WORDS + index * ROW_WORDS :][:ROW_WORDS] = torch.tensor(moved)
    batch.table[row.span_at + SpanRecord._fields.index("position")] += 1


class ReferenceOps:
    def embed(self, batch: Batch, table: Weight, out: Tensor, ids: Tensor | None = None) -> None:
        out[: _live(batch)] = table.data[0][_of_each_row(batch, "token") if ids is None else ids[: _live(batch), 0]]

    def rotation(
        self, batch: Batch, frequencies: Tensor, magnitude: float, out: RopeAngles, block: int = 1, offset: int = 0
    ) -> None:
        live = _live(batch)
        angles = (_of_each_row(batch, "position") // block * block + offset)[:, None] * frequencies * math.tau
        scale = torch.where(frequencies == 0, 1, magnitude)
        out.cos[:live], out.sin[:live] = angles.cos() * scale, angles.sin() * scale

    def linear(self, batch: Batch, source: Source, targets: Sequence[Projection], add: bool = False) -> None:
        live = _live(batch)
        x = _value(source, live)
        for weight, out in targets:
            out[:live] = torch.nn.functional.linear(x, weight.data[0], weight.bias) + (out[:live] if add else 0)

    def linear_groups(self, batch: Batch, x: Tensor, stack: Weight, out: Tensor) -> None:
        live = _live(batch)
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
        live = _live(batch)
        out[:live] = as_heads(x[:live], size, norm, angles).transpose(0, 1).flatten(1)

    def rescale(self, batch: Batch, x: Tensor, how: Rescale, out: Tensor) -> None:
        live = _live(batch)
        y = x[:live] if how.gate is None else x[:live] * silu(how.gate[:live])
        if how.centers:
            y = y - y.mean(1, keepdim=True)
        if how.norm:
            y = rms(y.unflatten(1, (how.groups, -1)), how.norm.scale.view(how.groups, -1), how.norm.eps).flatten(1)
        y = y * how.factor
        if how.temperature:
            periods = _of_each_row(batch, "position")[:, None] // how.temperature.period
            y *= 1 + how.temperature.slope * periods.log1p()
        if how.add:
            y += out[:live]
        if how.gain is not None:
            y *= how.gain
        out[:live] = how.cap * (y / how.cap).tanh() + y * 0 if how.cap else y

    def store(self, batch: Batch, k: Tensor, v: Tensor, how: AttentionArgs) -> None:
        self._write_cache(batch, k, v, how)
        self._keep_tail(batch, how)

    def attend(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, how: AttentionArgs, out: Tensor) -> None:
        self._write_cache(batch, k, v, how)
        queries = attention.as_queries(q[: _live(batch)], how)
        for span, rows in _spans(batch):
            out[rows] = attention.attend(span, queries[:, rows], batch.pages[span.slot], how)
        self._keep_tail(batch, how)

    def _write_cache(self, batch: Batch, k: Tensor, v: Tensor, how: AttentionArgs) -> None:
        live, slots, positions = _live(batch), _of_each_row(batch, "slot"), _of_each_row(batch, "position")
        attention.store(slots, positions, batch.pages[slots, positions // PAGE], k[:live], v[:live], how)

    def _keep_tail(self, batch: Batch, how: AttentionArgs) -> None:
        if exact := how.cache.exact:
            self.remember(batch, exact.fresh, exact.ring)

    def route(self, batch: Batch, logits: Tensor, rule: RoutingRule, out: Routing) -> None:
        live, used = _live(batch), out.experts.shape[1]
        logits = logits[:live]
        is_softmax = rule.score == "softmax"
        if is_softmax:
            scores = logits.softmax(1)
        else:
            scores = logits.sigmoid() if rule.score == "sigmoid" else softplus(logits).sqrt()
        ranked = logits if is_softmax else scores
        if rule.bias is not None:
            ranked = scores + rule.bias
        if rule.groups > 1:
            grouped = ranked.unflatten(1, (rule.groups, -1))
            places = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True).argsort(1)
            ranked = grouped.masked_fill(places[..., None] >= rule.used_groups, -math.inf).flatten(1)
        chosen = ranked.argsort(dim=1, descending=True, stable=True)[:, :used]
        if rule.table is not None:
            chosen = rule.table.view(-1, used)[_of_each_row(batch, "token")].long()
        weights = scores.gather(1, chosen)
        if rule.normalized and is_softmax:
            weights = logits.gather(1, chosen).softmax(1)  # the same ratios, even where the scores round to zero
        elif rule.normalized:
            weights = weights / weights.sum(1, keepdim=True).clamp(min=SMALLEST_SCORE_SUM)
        if rule.expert_scales is not None:
            weights = weights * rule.expert_scales[chosen]
        out.experts[:live] = chosen
        out.weights[:live] = weights * rule.scale

    def experts(self, batch: Batch, source: Source, routing: Routing, experts: Experts, out: Tensor, add: bool) -> None:
        live = _live(batch)
        x = _value(source, live)
        total = out[:live].clone() if add else torch.zeros_like(out[:live])
        for index in routing.experts[:live].unique().tolist():
            rows, ranks = (routing.experts[:live] == index).nonzero().T
            gate, up = (_stacked_linear(x[rows], stack, index) for stack in (experts.gate, experts.up))
            hidden = _value(Glu(up, gate, experts.limit, activation=experts.activation), len(rows))
            result = _stacked_linear(hidden, experts.down, index)
            total.index_add_(0, rows, result * routing.weights[rows, ranks, None])
        out[:live] = total

    def delta_rule(self, batch: Batch, x: Tensor, rule: DeltaRule, out: Tensor) -> None:
        for span, rows in _spans(batch):
            _recur(span, x[rows], rule, out[rows])
        self.remember(batch, x, rule.ring)

    def short_convolution(self, batch: Batch, x: Tensor, weights: Tensor, ring: Tensor, out: Tensor) -> None:
        taps = weights.view(-1, out.shape[1])
        for span, rows in _spans(batch):
            b, c, v = history(span.position - len(taps) + 1, span.position, x[rows], ring[span.slot]).chunk(3, 1)
            out[rows] = ((b * v).unfold(0, len(taps), 1) * taps.T).sum(2) * c[len(taps) - 1 :]
        self.remember(batch, x, ring)

    def dilated_convolution(
        self, batch: Batch, x: Tensor, weights: Tensor, dilation: int, ring: Tensor, out: Tensor
    ) -> None:
        taps = weights.view(-1, x.shape[1])
        reach = (len(taps) - 1) * dilation
        for span, rows in _spans(batch):
            inputs = history(span.position - reach, span.position, x[rows], ring[span.slot])
            out[rows] += silu((inputs.unfold(0, reach + 1, 1)[..., ::dilation] * taps.T).sum(2))
        self.remember(batch, x, ring)

    def sum_gated_streams(self, batch: Batch, x: Tensor, gates: Tensor, out: Tensor) -> None:
        live = _live(batch)
        out[:live] = (x[:live] * gates[:live].sigmoid()).unflatten(1, (STREAMS, -1)).sum(1)

    def add_to_streams(self, batch: Batch, y: Tensor, weights: Tensor, x: Tensor) -> None:
        live = _live(batch)
        x[:live] += (2 * weights[:live, :, None].sigmoid() * y[:live, None]).flatten(1)

    def gate_by_match(self, batch: Batch, keys: Tensor, queries: Tensor, y: Tensor, out: Tensor) -> None:
        live = _live(batch)
        match = (keys[:live] * queries[:live]).unflatten(1, (STREAMS, -1)).sum(2) / math.sqrt(y.shape[1])
        gates = (match.sign() * match.abs().clamp(min=SMALLEST_MATCH).sqrt()).sigmoid()
        out[:live] = (gates[..., None] * y[:live, None]).flatten(1)

    def merge_streams(self, batch: Batch, x: Tensor, mix: StreamMix | None, out: Tensor) -> None:
        live = _live(batch)
        shares = (_stream_weights(mix, live, 0).sigmoid() + mix.eps)[..., None] if mix else 1 / STREAMS
        out[:live] = (x[:live].unflatten(1, (STREAMS, -1)) * shares).sum(1)

    def spread_streams(self, batch: Batch, y: Tensor, mix: StreamMix, x: Tensor) -> None:
        live = _live(batch)
        matrix = _stream_weights(mix, live, 2).unflatten(1, (STREAMS, -1)).softmax(2) + mix.eps
        for axis in ([2, 1] * mix.rounds)[1:]:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + mix.eps)
        added = 2 * _stream_weights(mix, live, 1).sigmoid()[..., None] * y[:live, None]
        x[:live] = (matrix.mT @ x[:live].unflatten(1, (STREAMS, -1)) + added).flatten(1)

    def compress(self, batch: Batch, x: Tensor, how: Compressor) -> None:
        for span, rows in _spans(batch):
            compressed.compress(span, batch.pages[span.slot], x[rows], how)

    def choose_entries(self, batch: Batch, q: Tensor, weights: Tensor, index: Index) -> None:
        for number, row in enumerate(_rows(batch)):
            best = compressed.best_entries(row.position, batch.pages[row.slot], q[number], weights[number], index)
            index.chosen[number, : len(best)] = best

    def attend_shared(self, batch: Batch, q: Tensor, how: SharedAttentionArgs, out: Tensor) -> None:
        for span, rows in _spans(batch):
            for row in range(rows.start, rows.stop):
                out[row] = compressed.attend(span, row, batch.pages[span.slot], q[row], how)

    def scatter(self, batch: Batch, x: Tensor, columns: Tensor, out: Tensor) -> None:
        live = _live(batch)
        out[:live, columns] = x[:live]

    def remember(self, batch: Batch, x: Tensor, ring: Tensor) -> None:
        length = ring.shape[1]
        for span, rows in _spans(batch):
            kept = torch.arange(span.rows)[-length:]
            ring[span.slot, (span.position + kept) % length] = x[rows][kept].to(ring.dtype)

    def store_entries(self, batch: Batch, x: Tensor, entries: Tensor) -> None:
        positions = _of_each_row(batch, "position")
        pages = batch.pages[_of_each_row(batch, "slot"), positions // PAGE]
        entries[pages * PAGE + positions % PAGE] = compressed.as_stored(x[: len(positions)], entries)

    def take_rows(self, batch: Batch, x: Tensor, out: Tensor) -> None:
        out[: _live(batch)] = x[_of_each_row(batch, "source")]

    def span_convolution(self, batch: Batch, x: Tensor, coefficients: Tensor, base: Tensor, out: Tensor) -> None:
        for _, rows in _spans(batch):
            out[rows] = lattice.convolved(x[rows], coefficients[rows].contiguous(), base)

    def top_candidates(self, batch: Batch, logits: Tensor, out: Candidates) -> None:
        for _, rows in _spans(batch):
            lattice.find_candidates(logits[rows], out, rows)

    def attend_candidates(self, batch: Batch, qkv: Tensor, bias: Tensor, count: int, heads: int, out: Tensor) -> None:
        for span, rows in _spans(batch):
            if span.rows > 1:
                out[rows][1:] = lattice.attended(qkv[rows][1:], bias, count, heads)

    def score_candidates(self, batch: Batch, how: Lattice, logits: Tensor) -> None:
        for index, row in enumerate(_rows(batch)):
            logits[index] = -LARGEST_LOGIT
            logits[index, how.candidates.ids[row.source]] = lattice.scores_after(row.token, row.source, how)

    def sample(self, batch: Batch, logits: Tensor, how: SamplerBuffers, picks: Tensor) -> None:
        for index, row in enumerate(_rows(batch)):
            earlier = how.history[row.slot, : row.position + 1].numpy()
            settings = how.settings[row.slot].numpy().view(SETTINGS)[0]
            token, probability = pick_token(
                logits[index].numpy(), earlier, settings, how.masks[index].numpy(), how.logit_offsets[index].numpy()
            )
            picks.numpy()[index] = token, np.float32(probability).view(np.int32)

    def extend(self, batch: Batch, picks: Tensor, confidence: Tensor | None, history: Tensor, drafts: Tensor) -> None:
        live = 0
        for index, row in enumerate(_rows(batch)):
            draft, numbers, token = drafts[index], drafts[index].view(torch.float32), int(picks[index, 0])
            chance = picks.view(torch.float32)[index, 1] if confidence is None else confidence[index, 0].sigmoid()
            is_open = draft[DRAFT_LENGTH] == draft[DRAFT_TRIES]
            is_kept = is_open and token >= 0 and chance >= numbers[DRAFT_LOWEST_CHANCE]
            if is_kept:
                place = DRAFT_HEADER_WORDS + 2 * int(draft[DRAFT_LENGTH])
                draft[place], numbers[place + 1] = token, chance
                draft[DRAFT_LENGTH] += 1
            draft[DRAFT_TRIES] += 1
            if draft[DRAFT_TRIES] < draft[DRAFT_LIMIT]:
                _move_on(batch, index, row, max(token, 0))
                history[row.slot, row.position + 1] = max(token, 0)
                if is_kept:
                    live = index + 1
        batch.table[LIVE_ROWS] = batch.table[SPAN_COUNT] = live

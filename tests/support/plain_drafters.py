"""DFlash, DSpark and DeepSeek-V4's MTP head once more, in plain torch with no cache. They share no product code."""

import math

import torch
from torch.nn.functional import gelu, silu, softplus

from tests.support.oracles import rms
from tests.support.sidecars import MASK


def _own(tensors, layer):
    return {name.removeprefix(f"blk.{layer}."): x for name, x in tensors.items()}


def _apply_rope(s, x, positions, divisors=1):
    """x is [position, head, feature]."""
    angles = positions[:, None, None] * s.rope_base ** (-torch.arange(0, s.rope_dims, 2) / s.rope_dims) / divisors
    if s.architecture == "deepseek4":
        pairs = torch.view_as_complex(x[..., -s.rope_dims :].unflatten(-1, (-1, 2)).contiguous()) * (1j * angles).exp()
        return torch.cat([x[..., : -s.rope_dims], torch.view_as_real(pairs).flatten(-2)], -1)
    pairs = torch.complex(*x.chunk(2, -1)) * (1j * angles).exp()
    return torch.cat([pairs.real, pairs.imag], -1)


def _scores(q, k, window, causal, scale=None):
    distance = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = torch.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    return scores.masked_fill((distance >= window) | (distance < 0) & causal, -math.inf)


def _glu(activation, gate, up):
    if activation == "swigluoai":
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
    return up * (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh"))


def _base_layer(s, w, x, context, window, causal, keys, has_rope):
    """It follows `build_inject` and `build_layers` of llama.cpp's DFlash graph."""

    def rotated(y, positions):
        return _apply_rope(s, y, positions, w.get("rope_freqs", 1)) if has_rope else y

    def post_normed(y, name):
        return rms(y, w[name]) if name in w else y

    u, positions = rms(x, w["attn_norm"]), torch.arange(len(context) + len(x))
    q = rotated(rms((u @ w["attn_q"].T).view(len(x), s.heads, -1), w["attn_q_norm"]), positions[len(context) :])
    k = (torch.cat([context, u]) @ w["attn_k"].T).view(len(positions), s.kv_heads, -1)
    v = (torch.cat([context, u]) @ w["attn_v"].T).view_as(k) if "attn_v" in w else rms(k)
    k, v = (y.repeat_interleave(s.heads // s.kv_heads, 1) for y in (rotated(rms(k, w["attn_k_norm"]), positions), v))
    scores = _scores(q, k, window, causal, keys.get("dflash.attention.scale"))
    sinks = w.get("attn_sinks", torch.full((s.heads,), -math.inf))[:, None, None].expand(-1, len(x), 1)
    weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    attended = torch.einsum("hqk,khd->qhd", weights, v).flatten(1) @ w["attn_output"].T
    x = x + post_normed(attended * keys.get("dflash.attention.value_scale", 1), "post_attention_norm")
    u = rms(x, w["ffn_norm"])
    hidden = _glu(keys.get("dflash.hidden_activation", "silu"), u @ w["ffn_gate"].T, u @ w["ffn_up"].T)
    return (x + post_normed(hidden @ w["ffn_down"].T, "post_ffw_norm")) * w.get("layer_output_scale", 1)


def _merged(w, name, x):
    mixes = rms(x.flatten(1)) @ w[f"{name}_fn"].T
    mixes = mixes * w[f"{name}_scale"][(torch.arange(mixes.shape[1]) // 4).clamp(max=2)] + w[f"{name}_base"]
    return torch.einsum("ts,tse->te", mixes[:, :4].sigmoid() + 1e-6, x), mixes


def _connected(w, name, x, block):
    merged, mixes = _merged(w, f"hc_{name}", x)
    matrix = mixes[:, 8:].view(-1, 4, 4).softmax(2) + 1e-6
    for turn in range(39):
        matrix = matrix / (matrix.sum(1 + turn % 2, keepdim=True) + 1e-6)
    result = block(rms(merged, w[f"{name}_norm"]))
    return 2 * mixes[:, 4:8, None].sigmoid() * result[:, None] + torch.einsum("tij,tie->tje", matrix, x)


def _deepseek_layer(s, w, x, context, _, causal):
    def attention(u):
        positions = torch.arange(len(context) + len(u))
        q = rms((rms(u @ w["attn_q_a"].T, w["attn_q_a_norm"]) @ w["attn_q_b"].T).view(len(u), s.heads, -1))
        kv = _apply_rope(s, rms(torch.cat([context, u]) @ w["attn_kv"].T, w["attn_kv_a_norm"])[:, None], positions)
        weights = _scores(_apply_rope(s, q, positions[len(context) :]), kv, s.window, causal).exp()
        weights /= weights.sum(-1, keepdim=True) + w["attn_sinks"].exp()[:, None, None]
        heads = _apply_rope(s, (weights @ kv[:, 0]).transpose(0, 1), -positions[len(context) :])
        groups = zip(heads.flatten(1).chunk(s.groups, 1), w["attn_output_a"].chunk(s.groups), strict=True)
        return torch.cat([part @ matrix.T for part, matrix in groups], 1) @ w["attn_output_b"].T

    def expert(u, kind, index=...):
        gate, up, down = (w[f"ffn_{part}_{kind}"][index] for part in ("gate", "up", "down"))
        return down @ (silu((gate @ u).clamp(max=s.limit)) * (up @ u).clamp(-s.limit, s.limit))

    def mixture(u):
        scores = softplus(w["ffn_gate_inp"] @ u).sqrt()
        chosen = (scores + w["exp_probs_b.bias"]).topk(s.used).indices
        return expert(u, "shexp") + sum(1.5 * scores[i] / scores[chosen].sum() * expert(u, "exps", i) for i in chosen)

    return _connected(w, "ffn", _connected(w, "attn", x, attention), lambda u: torch.stack(list(map(mixture, u))))


def block_draft(s, w, taps, anchor, rows, skipped, windows, causal, keys=None):
    """Each guess with its logits and its confidence. `w` holds the borrowed tensors too, and `keys` the metadata."""
    keys = keys or {}
    has_rope = keys.get("dflash.attention.rope_pattern", [True] * s.layers)
    is_deepseek, context = s.architecture == "deepseek4", rms(taps @ w["fc"].T, w["enc.output_norm"])
    x = w["token_embd"][[anchor] + [MASK] * (rows - 1)] * keys.get("dflash.embedding_scale", 1)
    x = x[:, None].repeat(1, 4, 1) if is_deepseek else x
    for layer, window in enumerate(windows):
        if is_deepseek:
            x = _deepseek_layer(s, _own(w, layer), x, context, window, causal)
        else:
            x = _base_layer(s, _own(w, layer), x, context, window, causal, keys, has_rope[layer])
    x = _merged(w, "output_hc", x)[0] if is_deepseek else x
    for merged, normed in zip(x[skipped:], rms(x, w["output_norm"])[skipped:], strict=True):
        logits, confidence = w["output"] @ normed * keys.get("dflash.logit_scale", 1), None
        if cap := keys.get("dflash.final_logit_softcapping"):
            logits = cap * (logits / cap).tanh()
        if "markov_w1" in w:
            logits = logits + w["markov_w2"] @ w["markov_w1"][anchor]
            state = torch.cat([merged if is_deepseek else normed, w["markov_w1"][anchor]])
            confidence = float((w["conf_proj"] @ state + w.get("conf_proj.bias", 0)).sigmoid())
        if "d2t" in w:
            logits = torch.full((s.vocabulary,), -1e30).index_copy(0, w["d2t"].flatten(), logits)
        yield (anchor := int(logits.argmax())), logits, confidence


def deepseek_mtp_draft(s, tensors, streams, ids, count):
    """The draft and its last logits, from the target's last residual at each of `ids` but the last."""
    w, ids, states = _own(tensors, s.layers), list(ids), torch.cat([torch.zeros_like(streams[:1]), streams])
    for _ in range(count):
        embedded = rms(w["token_embd"][ids], w["nextn.enorm"])[:, None].expand_as(states)
        x = torch.cat([embedded, rms(states, w["nextn.hnorm"])], -1) @ w["nextn.eh_proj"].T
        last = _deepseek_layer(s, w, x, torch.zeros(0, s.width), None, True)[-1:]
        logits = w["output"] @ rms(_merged(w, "output_hc", last)[0][0], w["nextn.shared_head_norm"])
        states, ids = torch.cat([states, last]), [*ids, int(logits.argmax())]
    return ids[-count:], logits

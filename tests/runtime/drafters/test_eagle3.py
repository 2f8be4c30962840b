"""EAGLE-3: its drafts against plain torch, and its place in a run."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from tests.support import oracles, sidecars, tiny
from tests.support.by_hand import Driver, head_after
from tests.support.oracles import rms
from tests.support.runs import random_prompt, with_head

TAPS = 0, 1, 2


def block(sizes, own, embedded, states, keeps_norm):
    normed = rms(states, own["attn_norm_2"])
    joined = torch.cat([rms(embedded, own["attn_norm"]), normed], 1)
    q, k, v = ((joined @ own[f"attn_{x}"].T).unflatten(1, (-1, sizes.head_size)).transpose(0, 1) for x in "qkv")
    angles = torch.arange(len(states))[:, None] * sizes.rope_base ** -(
        torch.arange(0, sizes.head_size, 2) / sizes.head_size
    )
    q, k = (
        torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * (1j * angles).exp()).flatten(2) for x in (q, k)
    )
    attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)
    x = (normed if keeps_norm else states) + attended @ own["attn_output"].T
    y = rms(x, own["ffn_norm"])
    return x + (silu(y @ own["ffn_gate"].T) * (y @ own["ffn_up"].T)) @ own["ffn_down"].T


@torch.no_grad()
def expected_draft(sizes, target, head, ids, count, is_normed):
    own, ids = {name.removeprefix("blk.0."): x for name, x in head.items()}, list(ids)
    taps = torch.cat([oracles.residuals(sizes, target, ids[:-1])[layer] for layer in TAPS], 1)
    states = (rms(taps, own["enc.output_norm"]) if is_normed else taps) @ own["fc"].T
    for _ in range(count):
        states = torch.cat([states, block(sizes, own, target["token_embd"][ids[1:]], states, is_normed)[-1:]])
        logits = own.get("output", target["output"]) @ rms(states[-1], own["output_norm"])
        ids.append(int(own["d2t"][0, logits.argmax()] if "d2t" in own else logits.argmax()))
    return ids[-count:], logits


@pytest.mark.parametrize("is_normed", [False, True], ids=["plain", "reduced and normed"])
def test_drafts_agree_with_plain_torch(backend, is_normed, tmp_path):
    sizes, file, ids = tiny.sizes_of("qwen3"), tiny.model(tmp_path, "qwen3"), random_prompt(30)
    keys = {"norm_before_fc": is_normed, "norm_before_residual": is_normed}
    head = sidecars.write_eagle3(tmp_path / "eagle3.gguf", sizes, TAPS, 64 * is_normed, **keys)
    target, drafter = with_head(file, head, backend, 3, cache="f32", chunk=17)
    tensors = oracles.tensors_of(head)
    draft, logits = expected_draft(sizes, oracles.tensors_of(file), tensors, ids, 3, is_normed)
    assert head_after(Driver(target), drafter, ids).draft(ids, 3) == draft
    got = drafter.model.runner.sampler.logits[0].cpu()
    torch.testing.assert_close(got[tensors["d2t"][0]] if is_normed else got, logits, rtol=0, atol=3e-4)


def test_a_run_takes_the_sidecar_and_keeps_its_text(result, tmp_path):
    file = tiny.model(tmp_path, "gpt-oss")
    head = sidecars.write_eagle3(tmp_path / "eagle3.gguf", tiny.sizes_of("gpt-oss"), TAPS)
    flags = "-m", file.path, "-p", "hi", "-n", 40, "--temp", 6, "--top-k", 0, "--top-p", 1, "--min-p", 0, "-s", 3
    plain = result(*flags, "--ignore-eos", "--backend", "cpu", "--spec-type", "none")
    drafted = result(*flags, "--ignore-eos", "--backend", "cpu", "--spec-type", "draft-eagle3", "-md", head.path)
    assert drafted["tokens"] == plain["tokens"] and 0 < drafted["stats"]["accepted"] < drafted["stats"]["drafted"]

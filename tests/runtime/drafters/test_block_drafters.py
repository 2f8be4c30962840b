"""DFlash, DSpark and DeepSeek-V4's MTP sidecar: their drafts against a second implementation, and their flags."""

import json

import numpy as np
import pytest
import torch

from tests.support import oracles, plain_drafters, sidecars, tiny
from tests.support.backends import ALL, FAST, make_backend
from tests.support.by_hand import Driver, head_after
from tests.support.runs import NOISY, WatchedRunner, generate, random_prompt, with_head

SLIDING = {"dflash.attention.sliding_window": 9, "dflash.attention.sliding_window_pattern": [True, False]}
DRAFTERS = {
    "dflash": ("qwen35moe", {"changes": SLIDING}),
    "causal dflash": ("qwen3", {"changes": {"dflash.attention.causal": True, "dflash.sample_from_anchor": True}}),
    "dspark": ("qwen3", {"rank": 32, "own": ["token_embd"]}),
    "reduced dspark": ("qwen3", {"rank": 16, "reduced": 99, "changes": {"dflash.sample_from_anchor": False}}),
    "deepseek dspark": ("deepseek4", {"rank": 16}),
}


def following(file, head, backend, ids, longest, **settings):
    target, drafter = with_head(file, head, backend, longest, cache="f32", chunk=17, **settings)
    return head_after(Driver(target), drafter, ids)


@pytest.mark.parametrize("name", DRAFTERS)
def test_block_drafts_agree_with_a_plain_implementation(backend, name, tmp_path):
    architecture, options = DRAFTERS[name]
    sizes, file = tiny.sizes_of(architecture, layers=3), tiny.model(tmp_path, architecture, layers=3)
    own, taps, block = sidecars.backbone_of(sizes, 2), [1, sizes.layers, 0], 6
    head = sidecars.write_block_drafter(tmp_path / "d.gguf", own, taps, block=block, **options)
    ids, keys, tensors = random_prompt(45), head.metadata, oracles.tensors_of(file)
    residuals = [x.mean(1) if x.ndim == 3 else x for x in oracles.residuals(sizes, tensors, ids[:-1])]
    skipped, tapped = not keys.get("dflash.sample_from_anchor", "rank" in options), [residuals[i] for i in taps]
    weights = {x: tensors[x] for x in ("token_embd", "output")} | oracles.tensors_of(head)
    mask = [9 if name == "dflash" else 99, 99][: own.layers], "causal" in name
    expected = list(plain_drafters.block_draft(own, weights, torch.cat(tapped, 1), ids[-1], block, skipped, *mask))

    guesser = following(file, head, backend, ids, 15, cuts=[1, 2])
    runner = guesser.model.runner
    assert runner.head.longest == len(expected) == block - skipped
    picks = guesser.picks(ids, len(expected))
    tokens, logits, confidences = zip(*expected, strict=True)
    assert tuple(pick.token for pick in picks) == tokens
    torch.testing.assert_close(runner.sampler.logits[0].cpu(), logits[-1], rtol=0, atol=3e-4)
    if "rank" in options:
        assert [pick.probability for pick in picks] == pytest.approx(confidences, abs=1e-4)
        sure = guesser.picks(ids, len(tokens), min(confidences) + 2e-4)
        assert sure == picks[: np.argmin(confidences)]


@pytest.mark.parametrize("name", ALL)
def test_deepseeks_mtp_sidecar_agrees_with_a_plain_implementation(name, tmp_path):
    sizes, ids = tiny.sizes_of("deepseek4"), random_prompt(45)
    file = tiny.model(tmp_path, "deepseek4")
    head = sidecars.write_mtp(tmp_path / "mtp.gguf", *tiny.parts_of("deepseek4", seed=1, mtp=True))
    streams = oracles.residuals(sizes, oracles.tensors_of(file), ids[:-1])[-1]
    draft, logits = plain_drafters.deepseek_mtp_draft(sizes, oracles.tensors_of(head), streams, ids, 4)
    guesser = following(file, head, make_backend(name), ids, 4, cuts=[2])
    assert guesser.draft(ids, 4) == draft
    torch.testing.assert_close(guesser.model.runner.sampler.logits[0].cpu(), logits, rtol=0, atol=3e-4)


@pytest.mark.parametrize("device", FAST)
@pytest.mark.parametrize("name", ["dflash", "reduced dspark", "deepseek dspark"])
def test_block_drafts_change_no_token_up_to_the_end_of_the_context(device, name, tmp_path):
    (architecture, options), backend, prompt = DRAFTERS[name], make_backend(device), random_prompt(30)
    file, own = tiny.model(tmp_path, architecture, ("Q8_0",)), sidecars.backbone_of(tiny.sizes_of(architecture))
    head = sidecars.write_block_drafter(tmp_path / "d.gguf", own, [1, 2], block=16, **options)
    plain = generate(WatchedRunner(file, backend, 256), prompt, NOISY, None)
    target, drafter = with_head(file, head, backend, 15, context=256, chunk=20, cuts=[2])
    run = generate(target, prompt, NOISY, None, drafter)
    run.assert_same_as(plain)
    assert 30 < run.finished.stats.accepted < run.finished.stats.drafted - 30  # only the shared noise makes it right


@pytest.fixture
def pair(tmp_path):
    def write(architecture="qwen3", taps=(1, 2), sizes=None, **options):
        own = sidecars.backbone_of(tiny.sizes_of(architecture, **sizes or {}))
        head = sidecars.write_block_drafter(tmp_path / "d.gguf", own, taps, **options)
        return "-m", tiny.model(tmp_path, architecture).path, "-md", head.path, "-p", "hi", "--backend", "cpu"

    return write


def test_the_kind_is_detected_or_named_and_the_block_limits_the_draft(longdraft, pair):
    line, common = pair(rank=16), ("-n", 60, "-s", 3, "--temp", 6, "--top-k", 0, "--min-p", 0, "--ignore-eos", "--json")
    kinds = [["--spec-type", kind] for kind in ("none", "dspark", "ngram-mod,draft-dspark")] + [
        ["--spec-draft-n-max", 9]
    ]
    results = [longdraft(*line, *common, *kind) for kind in kinds]
    plain, *drafted = (json.loads(out) for _, out, _ in results)
    assert all(run["tokens"] == plain["tokens"] and run["stats"]["drafted"] for run in drafted)
    assert all(run["stats"]["accepted"] > 5 for run in drafted[:2])  # the last tunes itself by the clock
    assert "--spec-draft-n-max 9 is cut to 5" in results[-1][2]
    assert json.loads(longdraft(*line, *common, *kinds[1], "--spec-draft-p-min", 1)[1])["stats"]["drafted"] == 0


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({"sizes": {"width": 64}}, [], "needs states of width 64, and that model has 96"),
        ({"taps": [1, 3]}, [], "a layer count of at least 3, and that model has 2"),
        ({"taps": [-1]}, [], "must list layers of the target"),
        ({"sizes": {"vocabulary": 300}, "own": ["token_embd"]}, [], "a vocabulary of 300, and that model has 267"),
        ({"changes": {"tokenizer.ggml.mask_token_id": 999}}, [], "mask token"),
        ({"block": 1}, [], "its block has no room"),
        ({"rank": 24}, [], "Markov rank of 24"),
        ({}, ["--spec-type", "draft-dspark"], "which is a draft-dflash drafter"),
        ({"rank": 16}, ["--spec-type", "draft-mtp"], "which is a draft-dspark drafter"),
        ({"changes": {"dflash.hyper_connection.single_pass": True}}, [], "a DeepSeek-V4.1 drafter"),
        ({"changes": {"dflash.lilicorr.rank": 4}}, [], "sets dflash.lilicorr.rank to 4"),
        ({"changes": {"general.architecture": "deepseek4-dspark"}}, [], "another engine's layout (deepseek4-dspark)"),
        ({"changes": {"dflash.hidden_activation": "relu"}}, [], "uses the activation 'relu'. Supported: silu"),
        ({"changes": {"dflash.attn_logit_softcapping": 50.0}}, [], "sets dflash.attn_logit_softcapping to 50.0"),
        ({"changes": {"dflash.attention.scale": -1.0}}, [], "attention.scale is -1.0, but it must be positive"),
        ({"changes": SLIDING | {"dflash.attention.sliding_window_pattern": [True]}}, [], "0 or more for layer 1"),
        ({"extras": ["attn_output.bias"]}, [], "it has the tensor blk.0.attn_output.bias"),
        ({"architecture": "deepseek4", "changes": {"dflash.attention.scale": 1.0}}, [], "sets dflash.attention.scale"),
        ({}, ["--spec-type", "draft-eagle3"], "draft-eagle3 cannot use"),
    ],
)
def test_a_sidecar_that_cannot_draft_is_refused_by_name(longdraft, pair, options, flags, message):
    code, out, err = longdraft(*pair(**options), *flags)
    assert (code, out) == (2, "") and message in err

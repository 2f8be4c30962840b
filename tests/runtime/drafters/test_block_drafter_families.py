"""DFlash and DSpark for Gemma 4, Muse Glimmer, Nemotron, gpt-oss and LFM2. The taps come from transformers' targets."""

import functools
import json

import pytest
import torch

from longdraft.gguf_loader.model_file import ModelFile
from tests.support import checkpoints, oracles, plain_drafters, sidecars, tiny
from tests.support.backends import ALL, make_backend
from tests.support.by_hand import Driver, head_after
from tests.support.runs import NOISY, WatchedRunner, generate, random_prompt, with_head

WIDTH, VOCABULARY = checkpoints.COMMON["hidden_size"], checkpoints.COMMON["vocab_size"]
BACKBONE = tiny.sizes_of("qwen3", width=WIDTH, vocabulary=VOCABULARY)
BLOCK, WINDOW = 6, 9
SLIDING = {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": [True, False]}

# For each variant: the target in `checkpoints.FAMILIES`, the sidecar's keys, and its other options.
VARIANTS = {
    "gemma dflash": ("gemma4-ple", SLIDING | {"embedding_scale": 8.0, "final_logit_softcapping": 3.0}, {}),
    "gemma dspark": (
        "gemma4",
        {"embedding_scale": 8.0, "attention.scale": 1.0, "hidden_activation": "gelu_pytorch_tanh"},
        {
            "rank": 16,
            "own": ["token_embd", "output"],
            "extras": ["post_attention_norm", "post_ffw_norm", "layer_output_scale"],
            "k_is_v": True,
            "rope_freqs": [1.0] * 4 + [1e30] * 12,
        },
    ),
    "muse assistant": ("muse-glimmer", SLIDING, {}),
    "nemotron dspark": (
        "nemotron-moe",
        SLIDING | {"attention.causal": True, "sample_from_anchor": False},
        {"rank": 16, "own": ["token_embd"], "extras": ["attn_sinks"]},
    ),
    "gpt-oss dflash": ("gpt-oss", {}, {}),
    "lfm2 dspark": ("lfm2", {}, {"rank": 16}),
    "other options": (
        "lfm2",
        {
            "hidden_activation": "swigluoai",
            "attention.value_scale": 0.6,
            "attention.rope_pattern": [False, True],
            "logit_scale": 0.5,
            "final_logit_softcapping": 2.0,
        },
        {"rank": 16, "extras": ["layer_output_scale"], "ffn_gain": 4},
    ),
}


def write_variant(folder, name, sizes, taps):
    _, keys, options = VARIANTS[name]
    changes = {f"dflash.{key}": value for key, value in keys.items()}
    return sidecars.write_block_drafter(folder / "d.gguf", sizes, taps, changes, block=BLOCK, **options)


def residuals_of(model, ids):
    """What enters each layer of a transformers model, and then what leaves the last."""
    layers = next(module for name, module in model.named_modules() if name.endswith("layers") and "vision" not in name)
    found = []
    hooks = [layers[0].register_forward_pre_hook(lambda _, inputs: found.append(inputs[0][0].clone()))]
    hooks += [layer.register_forward_hook(lambda _, __, output: found.append(output[0].clone())) for layer in layers]
    with torch.no_grad():
        model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return found


@pytest.fixture(scope="module")
def target_of(tmp_path_factory):
    """Gives a family's file, a prompt, and transformers' residuals for all of the prompt but its last token."""
    pytest.importorskip("transformers")

    @functools.cache
    def get(family):
        path, model = checkpoints.converted(family, tmp_path_factory.mktemp(family))
        ids = random_prompt(45)
        return ModelFile.open(path), ids, residuals_of(model, ids[:-1])

    return get


def plain_guesses(head, weights, tapped, anchor):
    keys = head.metadata
    skipped = not keys.get("dflash.sample_from_anchor", "markov_w1" in weights)
    windows = [WINDOW if slides else 99 for slides in keys.get("dflash.attention.sliding_window_pattern", [0, 0])]
    causal = keys.get("dflash.attention.causal", False)
    return list(plain_drafters.block_draft(BACKBONE, weights, tapped, anchor, BLOCK, skipped, windows, causal, keys))


def muse_assistant_guesses(head, weights, tapped, anchor):
    """As transformers drafts: neither the target's embedding norm nor its logit scale is applied."""
    import transformers

    config = transformers.MuseGlimmerAssistantConfig(
        hidden_size=WIDTH,
        intermediate_size=BACKBONE.hidden,
        num_hidden_layers=BACKBONE.layers,
        num_attention_heads=BACKBONE.heads,
        num_key_value_heads=BACKBONE.kv_heads,
        head_dim=BACKBONE.head_size,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": BACKBONE.rope_base},
        sliding_window=WINDOW - 1,  # Its window includes the position at this distance. llama.cpp's does not.
        layer_types=[checkpoints.LOCAL, checkpoints.GLOBAL],
        target_layer_ids=[layer - 1 for layer in head.metadata["dflash.target_layers"]],
        attn_implementation="eager",
    )
    names = {"norm": "output_norm", "encoder.fc": "fc", "encoder.output_norm_enc": "enc.output_norm"}
    in_layer = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
    in_layer |= {f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"} | {"self_attn.o_proj": "attn_output"}
    in_layer |= {f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"}
    in_layer |= {f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")}
    for layer in range(BACKBONE.layers):
        names |= {f"layers.{layer}.{theirs}": f"blk.{layer}.{ours}" for theirs, ours in in_layer.items()}
    model = transformers.MuseGlimmerAssistantModel(config).eval()
    model.load_state_dict({f"{theirs}.weight": weights[ours] for theirs, ours in names.items()})
    cache = transformers.cache_utils.DFlashCache(config=config)
    cache.set_previous_accepted_tokens(len(tapped))
    block = weights["token_embd"][[anchor] + [sidecars.MASK] * (BLOCK - 1)]
    with torch.no_grad():
        states = model(block[None], tapped[None], cache=cache).last_hidden_state[0, 1:]
    return [(int(logits.argmax()), logits, None) for logits in states @ weights["output"].T]


@pytest.mark.parametrize("device", ALL)
@pytest.mark.parametrize("name", VARIANTS)
def test_the_guesses_agree_with_a_second_implementation(target_of, name, device, tmp_path):
    file, ids, residuals = target_of(VARIANTS[name][0])
    head = write_variant(tmp_path, name, BACKBONE, range(len(residuals)))
    borrowed = oracles.tensors_of(file)
    weights = {x: borrowed.get(x, borrowed["token_embd"]) for x in ("token_embd", "output")} | oracles.tensors_of(head)
    oracle = muse_assistant_guesses if name == "muse assistant" else plain_guesses
    tokens, logits, confidences = zip(*oracle(head, weights, torch.cat(residuals, 1), ids[-1]), strict=True)

    target, drafter = with_head(file, head, make_backend(device), 15, cache="f32", chunk=17, cuts=[1])
    guesser = head_after(Driver(target), drafter, ids)
    for count, expected in enumerate(logits, 1):
        picks = guesser.picks(ids, count)
        torch.testing.assert_close(guesser.model.runner.sampler.logits[0].cpu(), expected, rtol=0, atol=3e-4)
    assert tuple(pick.token for pick in picks) == tokens
    if "markov_w1" in weights:
        assert [pick.probability for pick in picks] == pytest.approx(confidences, abs=1e-4)


@pytest.mark.parametrize("name", [name for name in VARIANTS if name != "other options"])
def test_the_drafts_change_no_token(target_of, name, tmp_path):
    file, prompt, residuals = target_of(VARIANTS[name][0])
    head = write_variant(tmp_path, name, BACKBONE, [1, len(residuals) - 1])
    backend = make_backend("cpu")
    plain = generate(WatchedRunner(file, backend), prompt, NOISY, 80)
    target, drafter = with_head(file, head, backend, BLOCK, chunk=20, cuts=[2])
    run = generate(target, prompt, NOISY, 80, drafter)
    run.assert_same_as(plain)
    assert 10 < run.finished.stats.accepted < run.finished.stats.drafted - 10  # Only the shared noise makes it right.


def test_the_command_line_drafts_with_gemmas_dspark(longdraft, target_of, tmp_path):
    head = write_variant(tmp_path, "gemma dspark", BACKBONE, [1, 2])
    line = "-m", target_of("gemma4")[0].path, "-md", head.path, "-p", "hi", "--backend", "cpu", "-n", 40, "--json"
    sampling = "-s", 3, "--temp", 6, "--top-k", 0, "--min-p", 0, "--ignore-eos"
    plain, drafted = (json.loads(longdraft(*line, *sampling, "--spec-type", kind)[1]) for kind in ("none", "dspark"))
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["stats"]["accepted"] > 5

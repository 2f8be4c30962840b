"""The back ends' agreement, prefixes and drafters, for the families that `synthetic_families.py` describes.

`test_checkpoints.py` compares them with transformers, and `test_op_promise.py` tests the promise.
"""

import pytest
import torch

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.generation.scheduler import Scheduler
from longdraft.runtime.models.dry_run import Requirements
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.footprint import state_bytes
from longdraft.runtime.planning.settings import EngineSettings
from tests.support import sidecars, tiny
from tests.support.backends import ALL, make_backend
from tests.support.by_hand import Driver, head_after
from tests.support.runs import NOISY, SAMPLED, WatchedRunner, all_logits, generate, random_prompt, with_head

# Between them these reach every kernel that the families add.
WITH_OWN_KERNELS = ["mistral3", "gemma4", "gpt-oss", "deepseek2", "lfm2", "nemotron_h_moe", "qwen3next", "qwen4exp"]
# The first token and the first draft of llama-server at commit f5e6915, on the same files.
ASSISTANT_ANCHOR, ASSISTANT_DRAFT = [232], [86, 181, 192, 96, 183]
SMALL = {"width": 32, "hidden": 32, "heads": 2, "used": 2, "value_heads": 4, "window": 2, "mtp": False}


@pytest.mark.parametrize("architecture", WITH_OWN_KERNELS)
def test_logits_agree_with_the_reference(fast, architecture, tmp_path):
    file, ids = tiny.model(tmp_path, architecture), random_prompt(70)
    got, exact = (all_logits(WatchedRunner(file, x, cache="f32"), ids) for x in (fast, make_backend("reference")))
    torch.testing.assert_close(got, exact, rtol=0, atol=1e-3)


def test_a_token_can_use_more_experts_than_a_vector_has_lanes(fast, tmp_path):
    """Nemotron 3 Super uses 22."""
    changes = SMALL | {"layers": 2, "experts": 25, "used": 22, "latent_size": 0}
    file, ids = tiny.model(tmp_path, "nemotron_h_moe", **changes), random_prompt(2)
    got, exact = (
        all_logits(WatchedRunner(file, x, cache="f32", chunk=16), ids) for x in (fast, make_backend("reference"))
    )
    torch.testing.assert_close(got, exact, rtol=0, atol=1e-3)


def test_a_ring_of_pages_holds_what_a_whole_cache_would(tmp_path):
    file, ids = tiny.model(tmp_path, "gpt-oss", window=300), random_prompt(1100)
    ring = WatchedRunner(file, make_backend("cpu"), 2048, chunk=16)
    file.metadata["gpt-oss.context_length"] = 300  # a window that covers the trained context gets no ring
    whole = WatchedRunner(file, make_backend("cpu"), 2048, chunk=16)
    assert [[cache.pages for cache in runner.caches] for runner in (ring, whole)] == [[3, 8], [8, 8]]
    assert torch.equal(all_logits(ring, ids), all_logits(whole, ids))


def test_the_plan_counts_only_the_window(tmp_path):
    model = Model.read(tiny.model(tmp_path, "gemma3", interval=9))
    needs = Requirements.of(unit.needs for unit in model.units)
    assert len({state_bytes(needs, EngineSettings(context), "cpu") for context in (4096, 65536)}) == 1


@pytest.mark.parametrize("architecture", ["gemma4", "lfm2", "nemotron_h", "deepseek2", "qwen4exp"])
def test_a_reused_prefix_gives_the_bits_of_a_fresh_run(architecture, tmp_path):
    file, prompt = tiny.model(tmp_path, architecture, ("Q8_0",)), random_prompt(900)
    runner = WatchedRunner(file, make_backend("cpu"), 2048, cuts=(3,) if architecture == "gemma4" else (), snapshots=2)
    scheduler = Scheduler(runner)
    generate(runner, prompt, SAMPLED, 600, scheduler=scheduler)
    again = generate(runner, [*prompt, 7, 8], SAMPLED, 9, scheduler=scheduler)
    assert again.finished.stats.reused_tokens > 880
    again.assert_same_as(generate(WatchedRunner(file, make_backend("cpu"), 2048), [*prompt, 7, 8], SAMPLED, 9))


@pytest.mark.parametrize("architecture", ["glm4moe", "deepseek2", "nemotron_h_moe", "qwen3next", "qwen4exp"])
def test_an_mtp_head_drafts_and_changes_no_bit(architecture, tmp_path):
    file, backend, prompt = tiny.model(tmp_path, architecture, ("Q8_0",)), make_backend("cpu"), random_prompt(20)
    target, drafter = with_head(file, file, backend)
    drafted = generate(target, prompt, NOISY, 40, drafter)
    drafted.assert_same_as(generate(WatchedRunner(file, backend), prompt, NOISY, 40))
    assert 0 < drafted.finished.stats.accepted < drafted.finished.stats.drafted


@pytest.mark.parametrize("name", ALL)
def test_gemmas_assistant_guesses_as_in_llama_cpp(name, tmp_path):
    file, head = sidecars.gemma_and_assistant(tmp_path)
    target, drafter = with_head(file, head, make_backend(name), 5, cache="f32", chunk=17)
    ids = random_prompt(30) + ASSISTANT_ANCHOR
    assert head_after(Driver(target), drafter, ids).draft(ids, 5) == ASSISTANT_DRAFT


def test_gemmas_assistant_changes_no_bit_and_fits_only_gemma(tmp_path):
    (file, head), backend, prompt = sidecars.gemma_and_assistant(tmp_path), make_backend("cpu"), random_prompt(20)
    target, drafter = with_head(file, head, backend, cuts=[1])
    drafted = generate(target, prompt, NOISY, 90, drafter)
    drafted.assert_same_as(generate(WatchedRunner(file, backend), prompt, NOISY, 90))
    assert 0 < drafted.finished.stats.accepted < drafted.finished.stats.drafted
    with pytest.raises(BadInput, match="it needs a Gemma 4"):
        with_head(tiny.model(tmp_path, "gemma3"), head, backend)


@pytest.mark.parametrize(
    ("architecture", "key", "value", "message"),
    [
        ("llama", "prism.hadamard.size", 64, "sets prism.hadamard.size to 64"),
        ("llama", "llama.attention.causal", False, "sets llama.attention.causal to False"),
        ("gemma3", "gemma3.attn_logit_softcapping", 50.0, "sets gemma3.attn_logit_softcapping"),
        ("gemma4", "gemma4.attention.head_count_kv", [2], "needs a value of 0 or more for layer 1"),
        ("gemma4", "gemma4.attention.shared_kv_layers", 3, "no earlier layer is of its kind"),
        ("deepseek2", "deepseek2.expert_group_count", 4, "cannot choose 3 experts from 2 of 4 groups"),
        ("deepseek2", "deepseek2.attention.kv_lora_rank", 1024, "at most 640"),
        ("deepseek2", "deepseek2.rope.scaling.attn_factor", 2.0, "sets deepseek2.rope.scaling.attn_factor"),
        ("deepseek2", "deepseek2.attention.sliding_window", 9, "sets deepseek2.attention.sliding_window"),
        ("smollm3", "smollm3.hidden_activation", "gelu", "sets smollm3.hidden_activation"),
        ("smollm3", "smollm3.attention.value_scale", 0.5, "sets smollm3.attention.value_scale"),
        ("smollm3", "smollm3.attention.temperature_scale", 0.1, "sets smollm3.attention.temperature_scale"),
        ("gpt-oss", "gpt-oss.expert_weights_scale", 2.0, "sets gpt-oss.expert_weights_scale"),
        ("gpt-oss", "gpt-oss.swiglu_clamp_exp", [7.0, 9.0], "sets gpt-oss.swiglu_clamp_exp"),
        ("qwen3moe", "qwen3moe.expert_gating_func", 2, "sets qwen3moe.expert_gating_func"),
        ("mistral3", "mistral3.rope.scaling.yarn_attn_factor", 1.2, "may be the whole magnitude"),
        ("gemma4", "gemma4.attention.shared_kv_layers", 99, "99 of its 4 layers"),
        ("glm4moe", "glm4moe.expert_gating_func", 3, "softmax and sigmoid"),
        ("qwen4exp", "qwen4exp.attention.compress_ratios", [0, 0, 0, 4], "layer 1 the compress ratio 0"),
        ("qwen4exp", "qwen4exp.ple.head_vocab_sizes", [71, 74], "do not lie within the 144 rows"),
        ("qwen4exp", "qwen4exp.ple.layer_multipliers", [3, 5], "needs 3 values"),
        ("qwen4exp", "qwen4exp.ple.layers", [0, 2], "Supported: one"),
        ("nemotron_h", "nemotron_h.ssm.inner_size", 100, "Mamba heads"),
    ],
)
def test_metadata_that_cannot_be_obeyed_is_refused(architecture, key, value, message, tmp_path):
    file = tiny.model(tmp_path, architecture)
    file.metadata[key] = value
    with pytest.raises(BadInput, match=message):
        Model.read(file)


@pytest.mark.parametrize(
    ("architecture", "key", "same_as"),
    [
        ("mistral3", "rope.scaling.yarn_attn_factor", {"rope.scaling.attn_factor": 0.5}),
        ("mistral3", "rope.scaling.yarn_ext_factor", None),
        ("gemma3", "embedding_scale", None),
    ],
)
def test_a_key_that_changes_the_maths_is_obeyed(architecture, key, same_as, tmp_path):
    def logits(changes):
        file = tiny.model(tmp_path, architecture)
        file.metadata.update({f"{architecture}.{name}": value for name, value in changes.items()})
        return all_logits(WatchedRunner(file, make_backend("reference")), random_prompt(20))

    assert not torch.allclose(changed := logits({key: 0.5}), logits({}), atol=1e-2)
    assert same_as is None or torch.allclose(changed, logits(same_as), atol=1e-2)


def test_a_token_that_the_file_suppresses_is_never_picked(result, tmp_path):
    flags = "-p", "hi", "-n", 1, "--temp", 0, "--backend", "cpu"
    (best,) = result("-m", tiny.write_llama(tmp_path / "a.gguf"), *flags)["tokens"]
    path = tiny.write_llama(tmp_path / "b.gguf", {"tokenizer.ggml.suppress_tokens": [best]})
    assert result("-m", path, *flags)["tokens"] != [best]


def test_an_image_tower_is_left_out_with_a_note(longdraft, tmp_path):
    metadata, tensors = tiny.parts_of("gemma3")
    tower = {"v.blk.0.attn_q.weight": tensors["blk.0.attn_q.weight"]}
    paths = (tiny.write_gguf(tmp_path / f"{len(x)}.gguf", metadata, tensors | x) for x in ({}, tower))
    plain, got = (longdraft("-m", path, "-p", "hi", "-n", 5, "-s", 1, "--backend", "cpu") for path in paths)
    assert got[:2] == plain[:2] and got[0] == 0 and "tower" in got[2]

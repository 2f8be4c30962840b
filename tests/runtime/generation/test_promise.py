"""Speed settings never change the text: the same ids, from the same logit bits."""

import numpy as np
import pytest
import torch

from longdraft.gguf_loader.model_file import ModelFile
from tests.support import tiny
from tests.support.backends import FAST, make_backend, same_bits
from tests.support.runs import (
    GREEDY,
    GREEDY_PENALIZED,
    PENALIZED,
    SAMPLED,
    ScriptedDrafter,
    WatchedRunner,
    all_logits,
    by_small_model,
    drafted,
    generate,
    random_prompt,
)

SAMPLERS = {"greedy": GREEDY, "sampled": SAMPLED, "penalized": PENALIZED, "greedy-penalized": GREEDY_PENALIZED}


@pytest.fixture(params=FAST)
def device(request):
    return make_backend(request.param)


@pytest.fixture(params=["small", "mixed"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=SAMPLERS)
def sampling(request):
    return SAMPLERS[request.param]


def test_every_width_and_accepted_count_then_a_step_with_no_draft(device, model, sampling):
    script = [case for length in range(1, 16) for right in range(length + 1) for case in [(length, right), (0, 0)]]
    prompt, count = random_prompt(5), sum(right + 1 for _, right in script) + 2
    runners = [WatchedRunner(model, device, 1024) for _ in range(2)]
    plain = generate(runners[0], prompt, sampling, count)
    assert len(set(plain.tokens)) > 20
    run = drafted(runners[1], prompt, sampling, plain, script)
    assert run.finished.stats.graph_replays == run.finished.stats.steps == len(script) + 1

    for runner in runners:  # covers what rejected rows left past the end, so that the whole caches must be equal
        runner.feed(len(prompt) + count - 1, [3] * 16, 0)
    for a, b in zip(runners[0].caches, runners[1].caches, strict=True):
        assert all(map(torch.equal, a.keys.data + a.values.data, b.keys.data + b.values.data))


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_speed_settings_gives_the_plain_run(device, model, seed):
    rng = np.random.default_rng(seed)
    prompt, sampling = random_prompt(int(rng.integers(1, 300)), seed), list(SAMPLERS.values())[seed % 4]
    cache = ["f16", "f32", "f16 f32", "q8_0", "q4_0", "q8_0 q4_0"][seed if "mixed" in model.path.name else seed % 3]
    plain = generate(WatchedRunner(model, device, cache=cache, graphs=False), prompt, sampling, 60)
    assert plain.finished.stats.graph_replays == 0
    for chunk, threads in zip([1, 7, 17, 64, 200], rng.permutation([1, 2, 3, 5, 8]).tolist(), strict=True):
        settings = {"context": int(rng.choice([512, 768, 4096])), "graphs": chunk == 1 or bool(rng.integers(2))}
        backend = make_backend(device.name, threads)
        runner = WatchedRunner(model, backend, chunk=chunk, cache=cache, **settings)
        script = [(length, int(rng.integers(length + 1))) for length in rng.integers(0, 8, 6).tolist()]
        drafted(runner, prompt, sampling, plain, script)


def test_a_token_gives_the_same_bits_as_prompt_and_as_generated_text(device, model):
    runner, prompt = WatchedRunner(model, device), random_prompt(3)
    plain = generate(runner, prompt, PENALIZED, 300)
    for cut in (1, 15, 100, 253, 254):
        resumed = generate(runner, prompt + plain.tokens[:cut], PENALIZED, 20)
        assert resumed.tokens == plain.tokens[cut : cut + 20]
        assert same_bits(resumed.logits, plain.logits[cut : cut + 20])


def test_real_drafters_change_nothing(device, mixed, small, sampling):
    runner, prompt = WatchedRunner(mixed, device), random_prompt(40)
    plain = generate(runner, prompt, sampling, 200)

    def with_model(file, longest, ngram=0):
        return by_small_model(WatchedRunner(file, device, chunk=16), runner, longest, ngram)

    drafters = {"twin": with_model(mixed, 5), "stranger": with_model(small, 3), "chain": with_model(mixed, 2, ngram=15)}
    stats = {}
    for name, drafter in drafters.items():
        run = generate(runner, prompt, sampling, 200, drafter)
        run.assert_same_as(plain)
        stats[name] = run.finished.stats
    assert stats["twin"].accepted == stats["twin"].drafted > 150  # it shares the noise, so sampling loses nothing
    assert stats["stranger"].accepted < stats["stranger"].drafted / 10
    assert 0 < stats["chain"].accepted < stats["chain"].drafted


@pytest.mark.parametrize("ending", ["eos", "stop", "length", "context"])
def test_a_run_ends_inside_a_draft_where_plain_ends(device, small, ending):
    runner, prompt = WatchedRunner(small, device, 256), random_prompt(233)
    whole = generate(runner, prompt, SAMPLED, None).tokens
    rules = {"eos": {"ends": frozenset([whole[9]])}, "stop": {"stops": (f"{whole[8]}><{whole[9]}",)}}.get(ending, {})
    count = 10 if ending == "length" else None
    plain = generate(runner, prompt, SAMPLED, count, **rules)
    assert (plain.finished.reason, len(plain.tokens)) == (ending, 23 if ending == "context" else 10)
    run = generate(runner, prompt, SAMPLED, count, ScriptedDrafter(prompt + whole + [5] * 15, [(15, 15)] * 2), **rules)
    run.assert_same_as(plain)
    assert run.finished.stats.steps <= 2


def test_a_draft_token_that_breaks_the_model_changes_nothing(device, tmp_path):
    metadata, tensors = tiny.llama_parts()
    tensors["token_embd.weight"][1].view(np.float32)[1] = np.nan
    runner = WatchedRunner(ModelFile.open(tiny.write_gguf(tmp_path / "nan.gguf", metadata, tensors)), device)
    prompt = random_prompt(9)
    plain = generate(runner, prompt, GREEDY, 12)
    text = prompt + plain.tokens
    run = generate(runner, prompt, GREEDY, 12, ScriptedDrafter([*text[:12], 1, *text[13:]], [(6, 6)]))
    run.assert_same_as(plain)
    assert run.finished.stats.accepted == 2


@pytest.mark.slow
def test_the_vnni_and_portable_forms_agree_to_the_bit(mixed):
    ids = random_prompt(37)
    emulated = all_logits(WatchedRunner(mixed, make_backend("vnni-emulated")), ids)
    assert same_bits(emulated, all_logits(WatchedRunner(mixed, make_backend("portable")), ids))


@pytest.mark.slow
@pytest.mark.parametrize("name", FAST)
def test_a_long_drafted_run_equals_plain_in_flat_memory(name, small):
    import psutil

    count, prompt = 20_000, random_prompt(10)
    runner = WatchedRunner(small, make_backend(name), 20_224)
    plain = generate(runner, prompt, PENALIZED, count)
    rng = np.random.default_rng(0)
    script = [(length, int(rng.integers(length + 1))) for length in rng.integers(0, 16, 3500).tolist()]
    drafted(runner, prompt, PENALIZED, plain, script)

    before = psutil.Process().memory_info().rss
    for position in range(count):
        runner.feed(position % 500, prompt[: 1 + position % 10], 1)
    assert psutil.Process().memory_info().rss - before < 1 << 20
    assert runner.captures == 2

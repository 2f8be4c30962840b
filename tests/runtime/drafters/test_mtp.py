"""The MTP head: its drafts against transformers' layers, and its place in a run."""

import json
from dataclasses import replace

import pytest
import torch

from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler, run_alone
from longdraft.runtime.request import Request
from tests.support import oracles, sidecars, tiny
from tests.support.backends import FAST, make_backend
from tests.support.by_hand import Driver, head_after
from tests.support.runs import NOISY, ScriptedDrafter, WatchedRunner, generate, random_prompt, with_head


@torch.no_grad()
def expected_draft(sizes, tensors, ids, count):
    """The draft and its last logits. The head's block runs as a model of one layer."""
    own = {name.removeprefix(f"blk.{sizes.layers}."): x for name, x in tensors.items()}
    one_layer = tensors | {f"blk.0.{name}": x for name, x in own.items()}
    one_layer["output_norm"] = own["nextn.shared_head_norm"]
    block, ids = oracles.qwen(replace(sizes, layers=1, interval=1), one_layer), list(ids)
    states = oracles.qwen(sizes, tensors).model(torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state[0]
    states = torch.cat([torch.zeros(1, sizes.width), states])
    for _ in range(count):
        pair = oracles.rms(tensors["token_embd"][ids], own["nextn.enorm"]), oracles.rms(states, own["nextn.hnorm"])
        joined = torch.cat(pair, 1) @ own["nextn.eh_proj"].T
        last = block.model(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1:]
        states, logits = torch.cat([states, last]), block.lm_head(last[0])
        ids.append(int(logits.argmax()))
    return ids[-count:], logits


@pytest.mark.parametrize(("architecture", "as_sidecar"), [("qwen35", False), ("qwen35moe", True)])
def test_drafts_agree_with_transformers(backend, architecture, as_sidecar, tmp_path):
    parts, ids, count = tiny.parts_of(architecture), random_prompt(45), 4
    file = tiny.saved(tmp_path / "m.gguf", *parts)
    head = sidecars.write_mtp(tmp_path / "mtp.gguf", *parts) if as_sidecar else file
    target, drafter = with_head(file, head, backend, count, cache="f32", chunk=17, cuts=[1])
    guesser = head_after(Driver(target), drafter, ids)
    draft, logits = expected_draft(tiny.sizes_of(architecture), oracles.tensors_of(file), ids, count)
    assert guesser.draft(ids, count) == draft
    torch.testing.assert_close(drafter.model.runner.sampler.logits[0].cpu(), logits, rtol=0, atol=3e-4)


def test_the_head_has_a_page_for_the_row_after_a_whole_draft_that_ends_a_page(hybrid):
    target, drafter = with_head(hybrid, hybrid, make_backend("cpu"))
    prompt = random_prompt(240)
    plain = generate(target, prompt, NOISY, 20)
    generation = Generation(Request(prompt, NOISY, 20), target.context, lambda _: b"")
    request = RequestState(generation, DraftSettings(15, model=3), ScriptedDrafter(prompt + plain.tokens, [(15, 15)]))
    *_, finished = run_alone(Scheduler(target, drafter.model), request)
    assert generation.tokens == prompt + plain.tokens and finished.stats.accepted >= 15


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return tiny.model(tmp_path_factory.mktemp("mtp"), "qwen35moe", ("Q8_0", "F16"))


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("graphs", [True, False])
def test_it_changes_no_token_and_drafts_as_a_fresh_head_would(hybrid, name, graphs):
    backend, prompt, drafts = make_backend(name), random_prompt(30), {}
    plain = generate(WatchedRunner(hybrid, backend, 256), prompt, NOISY, None)
    host = make_backend(name) if graphs else None
    target, drafter = with_head(hybrid, hybrid, backend, 4, draft_host=host, context=256, graphs=graphs, chunk=20)
    guess = drafter.model.guess

    def noted(asks, wants_more):
        (picks,) = guess(asks, wants_more)
        drafts[len(asks[0].request.tokens)] = [pick.token for pick in picks]
        return [picks]

    drafter.model.guess = noted
    run = generate(target, prompt, NOISY, None, drafter._replace(ngram=1))
    run.assert_same_as(plain)
    assert run.finished.reason == "context" and 40 < run.finished.stats.accepted < run.finished.stats.drafted - 40
    assert len(drafts) < run.finished.stats.steps - 5  # so it has also followed steps that it did not draft for
    for length in [length for length, draft in drafts.items() if len(draft) == 4][-3:]:
        target, fresh = with_head(hybrid, hybrid, backend, 4, context=256)
        tokens = (prompt + plain.tokens)[:length]
        assert head_after(Driver(target, NOISY), fresh, tokens).draft(tokens, 4) == drafts[length]


def test_a_draft_waits_for_the_device_once_and_stops_where_it_is_unsure(hybrid, monkeypatch):
    target, drafter = with_head(hybrid, hybrid, make_backend("cpu"), 15)
    tokens, waits = random_prompt(10), []
    guesser = head_after(Driver(target), drafter, tokens)
    monkeypatch.setattr(type(target.sampler.picks), "receive", lambda *_: waits.append(1))
    monkeypatch.setattr(target.stages[0].backend, "wait", lambda: waits.append(1))
    picks = guesser.picks(tokens, 15)
    assert (len(picks), len(waits)) == (15, 1)
    doubt = min(range(15), key=lambda i: picks[i].probability)
    assert guesser.picks(tokens, 15, picks[doubt].probability * 1.0001) == picks[:doubt]


def test_the_head_is_loaded_only_when_it_is_used_and_shares_the_output(hybrid):
    def loaded(load):
        load(backend := make_backend("cpu"))
        return [tensor.name for tensor in backend.loaded]

    assert not any("blk.3." in name for name in loaded(lambda backend: WatchedRunner(hybrid, backend)))
    names = loaded(lambda backend: with_head(hybrid, hybrid, backend))
    assert (
        "blk.3.nextn.eh_proj.weight" in names and names.count("output.weight") == names.count("token_embd.weight") == 1
    )


def test_the_command_finds_the_head_in_the_file_or_in_a_sidecar(longdraft, tmp_path):
    parts = tiny.parts_of("qwen35moe")
    file = tiny.saved(tmp_path / "m.gguf", *parts)
    sidecar = sidecars.write_mtp(tmp_path / "mtp.gguf", *parts).path
    common = "-p", "hi", "-n", 40, "-s", 3, "--temp", 6, "--top-k", 0, "--min-p", 0, "--backend", "cpu", "--json"
    lines = (
        ["--spec-type", "none"],
        ["--spec-type", "draft-mtp"],
        ["-md", sidecar],
        ["--spec-type", "mtp,ngram-simple", "-md", sidecar],
        [],
    )
    runs = [json.loads(longdraft("-m", file.path, *common, "--ignore-eos", *line)[1]) for line in lines]
    assert all(run["tokens"] == runs[0]["tokens"] and run["stats"]["drafted"] for run in runs[1:])
    assert all(run["stats"]["accepted"] > 5 for run in runs[1::2])  # the others tune themselves by the clock

    other = tiny.model(tmp_path, "qwen35moe", width=64).path
    for line, message in [
        (["-m", other, "-md", sidecar], "it needs states of width 96, and that model has 64"),
        (["-m", tiny.model(tmp_path, "qwen3").path, "-md", sidecar], "it is a qwen35moe, and that model is a qwen3"),
        (["-m", sidecar], "belongs after -md"),
        (["-m", file.path, "-md", sidecar, "--spec-type", "draft-simple"], "which is a draft-mtp drafter"),
        (["-m", file.path, "-md", sidecar, "--spec-type", "draft-simple,mtp"], "names draft-mtp and draft-simple"),
    ]:
        code, _, err = longdraft(*line, *common)
        assert code == 2 and message in err

"""DFlash2, LiLiCorr, and MTP sidecars that borrow the target's matrices or attend densely."""

import json

import pytest
import torch

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.backends.ops import CandidateFeatures, Candidates
from longdraft.runtime.models.heads.mtp import Mtp
from longdraft.runtime.models.model import Model
from tests.support import sidecars, tiny
from tests.support.backends import batch_of, make_backend, rows_of
from tests.support.by_hand import Driver, head_after
from tests.support.llama_cpp_answers import ASKED, DRAFT, DRAFTERS, PROMPTS, STORED, write_pair
from tests.support.runs import GREEDY, SAMPLED, WatchedRunner, generate, random_prompt, with_head


@pytest.mark.parametrize("name", DRAFTERS)
def test_as_many_guesses_are_accepted_as_in_llama_cpp(name, tmp_path):
    """Each round drafts from the last token, and is cut to the tokens still wanted, as in llama-speculative-simple."""
    (file, head), backend = write_pair(tmp_path, name), make_backend("cpu")
    plain, (target, drafter) = (
        WatchedRunner(file, backend, cache="f32"),
        with_head(file, head, backend, DRAFT, cache="f32"),
    )
    stored = json.loads(STORED.read_bytes())["drafters"][name]
    for prompt, (generated, *expected) in zip(map(Tokenizer(file).encode, PROMPTS), stored, strict=True):
        text = prompt + generate(plain, prompt, GREEDY, generated + DRAFT).tokens
        length, drafted, accepted = len(prompt), 0, 0
        while length < len(prompt) + generated:
            draft = head_after(Driver(target), drafter, text[:length]).draft(text[:length], DRAFT)
            draft = draft[: max(ASKED - 1 - (length - len(prompt)), 0) or None]
            kept = next((index for index, token in enumerate(draft) if token != text[length + index]), len(draft))
            length, drafted, accepted = length + kept + 1, drafted + len(draft), accepted + kept
        assert [drafted, accepted] == expected
    assert sum(accepted for *_, accepted in stored) > 5


@pytest.mark.parametrize("name", DRAFTERS)
def test_each_back_end_guesses_as_the_reference_does(fast, name, tmp_path):
    (file, head), ids, results = write_pair(tmp_path, name), random_prompt(30), []
    for backend in (fast, make_backend("reference")):
        target, drafter = with_head(file, head, backend, DRAFT, cache="f32", chunk=17)
        picks = head_after(Driver(target), drafter, ids).picks(ids, DRAFT)
        results.append(([pick.token for pick in picks], drafter.model.runner.sampler.logits[0].cpu()))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[0][1], results[1][1], rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["dflash2", "lilicorr with convolutions", "dense mtp"])
def test_the_drafts_change_no_bit(fast, name, tmp_path):
    (file, head), prompt = write_pair(tmp_path, name), random_prompt(20)
    target, drafter = with_head(file, head, fast, DRAFT, chunk=20, cuts=[1], slots=2)
    drafted = generate(target, prompt, SAMPLED, 24, drafter)
    drafted.assert_same_as(generate(WatchedRunner(file, fast), prompt, SAMPLED, 24))
    assert 0 < drafted.finished.stats.accepted < drafted.finished.stats.drafted


def test_candidates_come_from_all_over_a_large_vocabulary_and_ties_go_to_the_lower_id(fast):
    logits, results = torch.randn(3, 9001, generator=torch.Generator().manual_seed(0)), []
    logits[1, [9000, 17, 4100]] = 7
    for backend in (fast, make_backend("reference")):
        ids, slots = (backend.rows(16, columns).view(torch.int32) for columns in (7, 1))
        norm = (backend.constant(torch.linspace(low, 2, 5).numpy()) for low in (1, -1))
        found = Candidates(ids, backend.rows(16, 7), slots, CandidateFeatures(*norm, backend.rows(16, 7 * 16)))
        backend.ops.top_candidates(batch_of(backend, 0, 3, 16), rows_of(backend, logits, 16), found)
        results.append([each.cpu() for each in (ids, found.logits, slots, found.features.out)])
    assert results[0][0][1, :3].tolist() == [17, 4100, 9000]
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("name", "kind"), [("dflash2", "draft-dflash2"), ("lilicorr", "draft-lilicorr")])
def test_the_command_finds_the_kind_and_takes_draft_dflash_for_it_too(name, kind, result, longdraft, tmp_path):
    file, head = write_pair(tmp_path, name)
    line = "-m", file.path, "--backend", "cpu", "-p", "hi", "-n", 30, "-s", 1, "-c", 256
    plain = result(*line, "--spec-type", "none")["tokens"]
    for flags in ((), ("--spec-type", kind), ("--spec-type", "draft-dflash")):
        reply = result(*line, "-md", head.path, *flags)
        assert reply["tokens"] == plain and (reply["stats"]["drafted"] > 0 or not flags)
    code, _, err = longdraft(*line, "-md", head.path, "--spec-type", "draft-dspark")
    assert code == 2 and f"is a {kind} drafter" in err


@pytest.mark.parametrize("architecture", ["qwen35", "qwen4exp"])
def test_an_mtp_sidecar_without_embedding_and_output_guesses_as_one_with_them(architecture, tmp_path):
    metadata, tensors = tiny.parts_of(architecture)
    file, ids, logits = tiny.saved(tmp_path / "m.gguf", metadata, tensors), random_prompt(30), []
    shared = metadata | {f"{architecture}.nextn_shared_target_tensors": True}
    blocks = {name: tensor for name, tensor in tensors.items() if name.startswith("blk.")}
    for name, parts in ("whole", (metadata, tensors)), ("shared", (shared, blocks)):
        target, drafter = with_head(file, sidecars.write_mtp(tmp_path / name, *parts), make_backend("cpu"))
        head_after(Driver(target), drafter, ids).draft(ids, 3)
        logits.append(drafter.model.runner.sampler.logits[0])
    assert torch.equal(*logits) and logits[0].any()


@pytest.mark.parametrize(
    ("keys", "name"), [({}, "blk.3.attn_sinks.weight"), ({}, "fc.weight"), ({"qwen35.attention.scale": 2.0}, None)]
)
def test_an_mtp_sidecar_with_an_unknown_tensor_or_key_is_refused_by_name(keys, name, tmp_path):
    metadata, tensors = tiny.parts_of("qwen35")
    target = Model.read(tiny.saved(tmp_path / "m.gguf", metadata, tensors))
    extra = {name: tensors["output_norm.weight"]} if name else {}
    with pytest.raises(BadInput, match=name or "qwen35.attention.scale"):
        Mtp.attach(sidecars.write_mtp(tmp_path / "d.gguf", metadata | keys, tensors | extra), target)

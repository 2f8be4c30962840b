"""SmolLM2-135M-Instruct, fetched and converted as a user's would be, against transformers."""

import json
import random
import subprocess
import sys

import pytest
import torch
import transformers

from longdraft.gguf_loader.hub.hub import fetch_model
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from tests.support.backends import HAS_CARD, make_backend
from tests.support.runs import GREEDY, ScriptedDrafter, WatchedRunner, all_logits, generate
from tests.support.texts import VARIED, random_text

pytestmark = pytest.mark.hub
REPO = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue? Answer in 2 sentences."


@pytest.fixture(scope="module")
def original():
    return transformers.AutoTokenizer.from_pretrained(REPO)


def chat_ids(original, *contents):
    messages = [{"role": role, "content": text} for role, text in zip(["user", "assistant"], contents, strict=False)]
    return original.encode(original.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))


def test_token_ids_agree_with_the_original_tokenizer():
    import huggingface_hub
    import tokenizers

    ours, rng = Tokenizer(ModelFile.open(fetch_model(REPO))), random.Random(0)
    theirs = tokenizers.Tokenizer.from_file(huggingface_hub.hf_hub_download(REPO, "tokenizer.json"))
    for text in [*VARIED, "<|im_start|>user\n hi <|im_end|><repo_name>", *(random_text(rng) for _ in range(500))]:
        assert ours.encode(text) == theirs.encode(text).ids, repr(text)


def test_logits_agree_with_transformers(original):
    ids = chat_ids(
        original, QUESTION, "Air scatters short waves of sunlight more than long ones, so blue comes from all over."
    )
    with torch.no_grad():
        exact = transformers.AutoModelForCausalLM.from_pretrained(REPO, dtype=torch.float32)(
            torch.tensor([ids])
        ).logits[0]
    half = WatchedRunner(ModelFile.open(fetch_model(f"{REPO}:F16")), make_backend("cpu"), cache="f32")
    torch.testing.assert_close(all_logits(half, ids), exact, rtol=0, atol=2e-3)

    quantized = all_logits(WatchedRunner(ModelFile.open(fetch_model(REPO)), make_backend("cpu")), ids)
    divergence = (exact.softmax(1) * (exact.log_softmax(1) - quantized.log_softmax(1))).sum(1)
    assert divergence.mean() < 0.01


@pytest.mark.gpu
@pytest.mark.slow
def test_a_few_tokens_through_the_cuda_kernels_agree_with_the_reference(original):
    """One step reads the prompt, and a second verifies a draft."""
    file, prompt = ModelFile.open(fetch_model(REPO)), original.encode("The three primary colors are red,")
    exact = generate(WatchedRunner(file, make_backend("reference")), prompt, GREEDY, 6)
    runner = WatchedRunner(file, make_backend("cuda"), chunk=16)
    run = generate(runner, prompt, GREEDY, 6, ScriptedDrafter(prompt + exact.tokens, [(4, 4)]))
    error = float(((run.logits - exact.logits).norm(dim=1) / exact.logits.norm(dim=1)).max())
    print(f"{original.decode(prompt + run.tokens)!r}; the logits differ by at most {error:.1e} of their size")
    assert run.tokens == exact.tokens and run.finished.stats.accepted == 4
    assert "blue" in original.decode(run.tokens) and error < 0.01


def test_the_command_answers_and_a_drafter_changes_only_the_steps(longdraft, original):
    command = ["-hf", REPO, "-p", QUESTION, "-n", 48, "--seed", 1, "--backend", "cpu", "--json"]
    plain, drafted = (
        json.loads(longdraft(*command, *more)[1])
        for more in (["--spec-type", "none"], ["-hfd", f"{REPO}:Q4_0", "--spec-type", "draft-simple"])
    )
    assert plain["prompt_tokens"] == chat_ids(original, QUESTION)
    assert "blue" in plain["text"]
    assert plain["text"] == original.decode(plain["tokens"], skip_special_tokens=True)
    assert drafted["tokens"] == plain["tokens"]
    assert drafted["stats"]["steps"] < plain["stats"]["steps"] * 0.7


@pytest.mark.gpu
def test_two_cards_with_drafts_and_graphs_give_the_text_of_one_card_without(tmp_path, monkeypatch):
    """The prompt has over 300 tokens, so its keys fill two pages. Each run has its own worker process."""
    if HAS_CARD and torch.cuda.device_count() < 2:
        cards = "CUDA0,CUDA0"
    else:
        cards = "CUDA0,CUDA1"
    facts = " ".join(f"Box {number} holds {number * 7 % 30} red apples." for number in range(1, 28))
    prompt = f"My dog is called Rex. {facts} What is my dog called?"
    model, drafter = fetch_model(REPO), fetch_model(f"{REPO}:Q4_0")
    monkeypatch.setenv("LONGDRAFT_CACHE", str(tmp_path))  # so that the cards have no verdict yet

    def run(*flags):
        line = [sys.executable, "-m", "longdraft", "run", "-m", model, "-p", prompt, "-s", "1", "--temp", "0.3"]
        line += ["--ignore-eos", "-n", "16", "-c", "512", "--json", *flags]
        done = subprocess.run(line, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        print(done.stderr)
        return json.loads(done.stdout) | {"stderr": done.stderr}

    drafted = run("-dev", cards, "-md", drafter, "--spec-type", "draft-simple", "--spec-draft-n-max", "4")
    plain = run("-dev", "CUDA0", "--spec-type", "none", "--disable-graphs")
    print(repr(plain["text"]))
    assert len(plain["prompt_tokens"]) > 300 and len(plain["tokens"]) == 16
    assert drafted["tokens"] == plain["tokens"] and "Rex" in plain["text"]
    assert "checking the kernels" in drafted["stderr"] and "checking" not in plain["stderr"]
    for stats in (drafted["stats"], plain["stats"]):
        assert (stats["backend"], stats["recoveries"]) == ("cuda", 0)
    assert (drafted["stats"]["graph_captures"], plain["stats"]["graph_captures"]) == (4, 0)  # two widths on each card
    assert drafted["stats"]["accepted"] > 4

"""SmolLM2-135M-Instruct, fetched and converted as a user's would be, against transformers."""

import json
import random

import pytest
import torch
import transformers

from gguf_loader.hub import fetch_model
from gguf_loader.model_file import ModelFile
from gguf_loader.tokenizer import Tokenizer
from tests.backends import make_backend
from tests.runs import WatchedEngine, all_logits
from tests.texts import VARIED, random_text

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
    half = WatchedEngine(ModelFile.open(fetch_model(f"{REPO}:F16")), make_backend("cpu"), cache="f32")
    torch.testing.assert_close(all_logits(half, ids), exact, rtol=0, atol=2e-3)

    quantized = all_logits(WatchedEngine(ModelFile.open(fetch_model(REPO)), make_backend("cpu")), ids)
    divergence = (exact.softmax(1) * (exact.log_softmax(1) - quantized.log_softmax(1))).sum(1)
    assert divergence.mean() < 0.01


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

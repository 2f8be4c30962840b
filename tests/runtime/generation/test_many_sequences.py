"""The other requests in the runner never change a reply: the same ids, from the same logit bits."""

from collections import Counter

import numpy as np
import pytest

from longdraft.runtime.engine.state_store import StateStore
from tests.support import sidecars, tiny
from tests.support.backends import FAST, make_backend
from tests.support.runs import GREEDY, WatchedRunner, by_small_model, generate, random_prompt, with_head
from tests.support.traffic import Client, Traffic, random_clients

CONTEXT = 768
TYPES = "Q8_0", "Q4_0", "F16"

# The architecture, its cache types, and what drafts for it.
CASES = {
    "dense": ("qwen3", "q8_0 q4_0", "small model"),
    "experts": ("qwen3moe", "f16", "block drafter"),
    "hybrid": ("qwen35", "f16", "small model"),
    "hybrid with experts": ("qwen35moe", "q8_0", "mtp"),
    "exact tail": ("qwen3", "turbo3 turbo4", "small model"),
    "deepseek": ("deepseek4", "f16", "block drafter"),
}


class Models:
    def __init__(self, folder, case, device, threads=2):
        architecture, self.cache, self.drafter = CASES[case]
        sizes = {"group_rank": 32} if architecture == "deepseek4" else {}
        self.file = self.head = tiny.model(folder, architecture, TYPES, **sizes)
        if self.drafter == "block drafter":
            backbone = sidecars.backbone_of(tiny.sizes_of(architecture, **sizes), 1)
            self.head = sidecars.write_block_drafter(folder / "d.gguf", backbone, [1, 0], block=5, rank=16)
        self.backend = make_backend(device, threads)
        self.alone = WatchedRunner(self.file, self.backend, CONTEXT, self.cache)

    def shared(self, **settings):
        """A runner for many sequences, and its draft model."""
        settings |= {"context": CONTEXT, "cache": self.cache}
        if self.drafter == "small model":
            runner = WatchedRunner(self.file, self.backend, **settings)
            return runner, by_small_model(WatchedRunner(self.file, self.backend, **settings), runner, 4).model
        runner, drafter = with_head(self.file, self.head, self.backend, **settings)
        return runner, drafter.model


def serve_at_random(models, seed, requests):
    """Return the counts of what happened."""
    rng = np.random.default_rng(seed)
    clients = random_clients(models.alone, rng, requests)
    settings = {
        "slots": int(rng.choice([3, 5, 8])),
        "spare_pages": int(rng.integers(1, 4)),
        "snapshots": int(rng.integers(1, 5)),
        "chunk": int(rng.choice([20, 64, 150])),
        "graphs": seed % 3 < 2,
        "cuts": [1] if seed % 2 else [],
    }
    traffic = Traffic(*models.shared(**settings), rng)
    traffic.serve(clients)
    for client in clients:
        client.assert_as_alone()
    return traffic.events


def assert_all_happened(runs):
    events = Counter()
    for run in runs:
        events.update(run)
    assert len(events) == 9 and all(events.values()), events


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", FAST)
def test_each_sequence_has_the_logits_of_its_run_alone(tmp_path, case, device):
    models = Models(tmp_path, case, device)
    assert_all_happened(serve_at_random(models, seed, 24) for seed in range(2))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("device", FAST)
def test_the_same_with_many_seeds(tmp_path, case, device):
    models = Models(tmp_path, case, device)
    assert_all_happened(serve_at_random(models, seed, 50) for seed in range(2, 32))


@pytest.mark.parametrize("copy", ["copy_page", "copy_slot", "restore_snapshot"])
def test_state_that_is_not_copied_is_noticed(tmp_path, monkeypatch, copy):
    monkeypatch.setattr(StateStore, copy, lambda *_: None)
    models = Models(tmp_path, "hybrid", "cpu")
    with pytest.raises(AssertionError, match=r"the (tokens|logits) differ"):
        for seed in range(4):
            serve_at_random(models, seed, 24)


@pytest.mark.parametrize("device", FAST)
def test_more_sequences_than_the_narrowest_step_holds(mixed, device):
    backend, rng = make_backend(device), np.random.default_rng(0)
    alone = WatchedRunner(mixed, backend, 256)
    prompts = [random_prompt(3, seed) for seed in range(70)]
    clients = [Client(prompt, GREEDY, generate(alone, prompt, GREEDY, 12)) for prompt in prompts]
    runner = WatchedRunner(mixed, backend, 256, slots=70, spare_pages=69)
    traffic = Traffic(runner, None, rng)
    traffic.serve(clients, arrival=1)
    assert traffic.most_decoding > 64
    for client in clients:
        client.assert_as_alone()

"""A split run gives the bits of an unsplit one."""

from itertools import combinations

import pytest
import torch

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.batch_table import LIVE_ROWS
from longdraft.runtime.engine.loaded_stage import LoadedStage
from longdraft.runtime.models.model import Taps
from tests.support import tiny
from tests.support.backends import FAST, make_backend, same_bits
from tests.support.runs import PENALIZED, WatchedRunner, all_logits, drafted, generate, random_prompt

SCRIPT = [(3, 3), (5, 2), (0, 0), (15, 9), (1, 0), (2, 2)]
EVERY_CUT = [cuts for count in (1, 2, 3) for cuts in combinations((1, 2, 3), count)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    sizes = {"width": 64, "hidden": 96, "heads": 4, "head_size": 32, "layers": 3}
    return ModelFile.open(
        tiny.write_llama(tmp_path_factory.mktemp("split") / "m.gguf", types=("Q8_0", "Q4_0"), **sizes)
    )


@pytest.mark.parametrize("name", FAST)
@pytest.mark.parametrize("cuts", EVERY_CUT, ids=str)
def test_every_cut_gives_the_unsplit_run_with_drafts_and_graphs(model, name, cuts):
    backend, prompt = make_backend(name), random_prompt(110)
    plain = generate(WatchedRunner(model, backend, cache="q8_0"), prompt, PENALIZED, 40)
    for chunk in (25, 512):
        runner = WatchedRunner(model, backend, cache="q8_0", cuts=cuts, chunk=chunk)
        stats = drafted(runner, prompt, PENALIZED, plain, SCRIPT).finished.stats
        assert (stats.graph_captures, stats.graph_replays) == (2 * (len(cuts) + 1), stats.steps)


@pytest.mark.parametrize(
    ("layout", "last_rows"), [({}, 1), ({"cuts": [3]}, 40), ({"taps": Taps((3,))}, 40)], ids=["whole", "cut", "tapped"]
)
def test_the_last_feed_forward_layer_skips_the_rows_that_nothing_reads(model, layout, last_rows, monkeypatch):
    backend, prompt, rows = make_backend("cpu"), random_prompt(40), {}
    every_row = all_logits(WatchedRunner(model, backend, cuts=[3]), prompt)
    runner, linear = WatchedRunner(model, backend, graphs=False, **layout), backend.ops.linear

    def counting(batch, source, targets, add=False):
        rows.update({weight.name: int(batch.table[LIVE_ROWS]) for weight, _ in targets})
        linear(batch, source, targets, add)

    monkeypatch.setattr(backend.ops, "linear", counting)
    runner.feed(0, prompt, 1)
    assert [rows[f"blk.{layer}.ffn_down.weight"] for layer in range(3)] == [40, 40, last_rows]
    assert same_bits(runner.seen[39], every_row[39])


@pytest.mark.gpu
@pytest.mark.parametrize("order", ["cpu first", "card first"])
def test_a_card_and_the_cpu_share_a_model(model, order):
    cuda, cpu = make_backend("cuda"), make_backend("cpu")
    split = {"backend": [cpu, cuda], "cuts": [2]} if order == "cpu first" else {"backend": [cuda, cpu], "cuts": [1]}
    prompt, runner = random_prompt(7), WatchedRunner(model, chunk=3, **split)
    plain = generate(WatchedRunner(model, chunk=16, **split), prompt, PENALIZED, 5)
    assert drafted(runner, prompt, PENALIZED, plain, [(2, 1), (1, 1)]).finished.stats.backend == "cpu+cuda"
    exact = all_logits(WatchedRunner(model, make_backend("reference")), prompt + plain.tokens[:-1])[-5:]
    assert torch.dist(plain.logits, exact) / exact.norm() < 0.06


def test_a_prompts_chunks_move_through_the_stages_in_a_pipeline(model, monkeypatch):
    backends, log = [make_backend("cpu") for _ in range(3)], []
    backends[2].works_alone = True  # as a card does
    runner, launch = WatchedRunner(model, backends, cuts=[1, 2], chunk=20), LoadedStage.launch

    def logged(stage, step, *rest):
        log.append(f"{'abc'[runner.stages.index(stage)]}{step[0].position // 20}")
        launch(stage, step, *rest)

    monkeypatch.setattr(LoadedStage, "launch", logged)
    backends[0].wait = lambda: log.append("|")
    generate(runner, random_prompt(70), PENALIZED, 1)
    assert " ".join(log) == "a0 | a1 b0 | c0 a2 b1 | c1 a3 b2 | c2 b3 c3"

"""CUDA ends a capture with an error if another graph is destroyed during it. Python's collector could do that."""

import gc
import weakref

import pytest

from longdraft.runtime.engine.program import Program
from tests.support import sidecars, tiny
from tests.support.backends import make_backend
from tests.support.runs import SAMPLED, WatchedRunner, by_small_model, generate, random_prompt, with_head


@pytest.fixture
def no_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def drafted_run(kind, backend, folder):
    file = head = tiny.model(folder, "deepseek4" if kind == "dspark" else "qwen35moe")
    if kind == "dspark":
        own = sidecars.backbone_of(tiny.sizes_of("deepseek4"), 1)
        head = sidecars.write_block_drafter(folder / "d.gguf", own, [1, 3], rank=16)
    elif kind == "eagle3":
        file = tiny.model(folder, "qwen3")
        head = sidecars.write_eagle3(folder / "d.gguf", tiny.sizes_of("qwen3"), [0, 1, 2])
    elif kind == "assistant":
        file, head = sidecars.gemma_and_assistant(folder)
    if kind == "small model":
        target = WatchedRunner(file, backend, cuts=[1], host=make_backend("cpu"))
        drafter = by_small_model(WatchedRunner(file, backend), target, 3)
    else:
        target, drafter = with_head(file, head, backend)
    generate(target, random_prompt(20), SAMPLED, 5, drafter)


@pytest.mark.parametrize("kind", ["mtp", "dspark", "eagle3", "assistant", "small model"])
def test_a_dropped_model_frees_its_graphs_without_the_collector(kind, tmp_path, monkeypatch, no_collection):
    """Which objects hold the graphs does not depend on the back end, and the CPU's is the quickest."""
    programs, initialize = [], Program.__init__
    monkeypatch.setattr(
        Program, "__init__", lambda self, *rest: programs.append(weakref.ref(self)) or initialize(self, *rest)
    )
    drafted_run(kind, make_backend("cpu"), tmp_path)
    assert len(programs) > 2
    assert not any(program() for program in programs)


@pytest.mark.gpu
def test_the_collector_destroys_no_graph_during_a_capture():
    backend, steps = make_backend("cuda"), []
    garbage = [backend.capture(lambda: None)]
    old_graph = weakref.ref(garbage[0])
    garbage.append(garbage)
    holder = [garbage]
    del garbage

    def step():
        steps.append(True)
        if len(steps) == 2:  # the first call comes before the capture
            holder.clear()
            steps.append([[] for _ in range(1_000_000)])  # enough to start a collection of every generation

    backend.capture(step)
    assert gc.isenabled() and len(steps) == 3
    gc.collect()
    assert old_graph() is None

"""Capture safety of the CUDA path. Its values are checked in the tests that the back ends share."""

import gc
import weakref

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.backend import Mailbox
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.engine.program import Program
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.models.layers.basic import Linear
from tests.support import sidecars, tiny
from tests.support.by_hand import Driver, head_after
from tests.support.cuda_stand_ins import FreedMemory, RecordingCard, SeparateMailbox, StandIn
from tests.support.runs import WatchedRunner, with_head

pytest.importorskip("triton")
pytestmark = pytest.mark.cuda_offline


class FakeMailbox(SeparateMailbox):
    send, receive = Mailbox.send, Mailbox.receive


class FakeCard(StandIn):
    """Holds tensors with no data, on a device that is not the CPU, and keeps a trace of what a step does."""

    name, capability = "fake", 90
    mailbox = FakeMailbox

    def __init__(self, index):
        self.device, self.trace, self.captured = torch.device("lazy", index), [], []

    def upload_buffer(self, nbytes):
        buffer = super().upload_buffer(nbytes)
        buffer.upload = lambda nbytes: torch.empty(nbytes, dtype=torch.uint8, device=self.device)
        return buffer

    def launch(self, kernel, grid, *arguments, **options):
        tensors = [x for x in tree_leaves(arguments) if torch.is_tensor(x)]
        assert all(x.device == self.device for x in tensors), kernel
        frozen = [
            (x.untyped_storage()._cdata, x.storage_offset(), x.shape) if torch.is_tensor(x) else x
            for x in tree_leaves(arguments)
        ]
        self.trace.append((kernel.__name__, grid, frozen, options))

    def capture(self, step):
        recorded_step = weakref.ref(step)  # a real graph would not keep it alive

        def trace():
            self.trace = []
            with OnlyViews():
                recorded_step()()
            return self.trace.copy()

        def replay():
            if trace() != captured:
                raise RunFailure("a replay would differ from a fresh run")

        step()
        captured = trace()
        self.captured.append(captured)
        return replay


class OnlyViews(TorchDispatchMode):
    """A captured step is Triton launches alone, so it cannot allocate, copy to the host or wait for the device."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and op is not torch.ops.prim.device.default:
            raise RunFailure(f"{op} in a captured step")
        return op(*args, **(kwargs or {}))


class FakeRunner(WatchedRunner):
    _collect = ModelRunner._collect


def step_on_fake_tensors(file, cuts=(), cache="f16"):
    from longdraft.runtime.backends.cuda.backend import CudaBackend

    cards = [FakeCard(1), FakeCard(0)]
    backends = [CudaBackend(card) for card in cards]
    with FakeTensorMode(allow_non_fake_inputs=True):
        runner = FakeRunner(file, (backends * 2)[: len(cuts) + 1], 1024, cache, cuts)
        for position, rows, scored in [(0, 300, 1), (300, 1, 1), (301, 16, 16), (305, 17, 0), (1020, 4, 4)]:
            runner.step([Rows.committed(position, [5] * rows, scored)])
        Driver(runner).read([5] * 1000)
    return [[any(name.startswith("matmul") for name, *_ in trace) for trace in card.captured] for card in cards]


def test_a_captured_step_stays_on_its_device_and_freezes_nothing_that_changes(mixed):
    assert step_on_fake_tensors(mixed) == [[True, True], []]


def test_a_layer_is_eleven_launches_and_a_step_waits_for_the_card_once(tmp_path, monkeypatch):
    from longdraft.runtime.backends.cuda.backend import CudaBackend

    waits, launches = [], []
    monkeypatch.setattr(FakeCard, "wait", lambda _: waits.append("wait"))
    monkeypatch.setattr(FakeMailbox, "receive", lambda *_: waits.append("receive"))
    for layers in (1, 2):
        file = ModelFile.open(
            tiny.write_llama(
                tmp_path / f"{layers}.gguf", types=("Q4_0",), width=1024, hidden=1024, head_size=128, layers=layers
            )
        )
        with FakeTensorMode(allow_non_fake_inputs=True):
            driver = Driver(FakeRunner(file, CudaBackend(card := FakeCard(0))))
            waits.clear()
            driver.verify([5] * 8, 1)
        assert waits == ["receive"]
        launches.append(len(card.trace))
    assert launches[1] - launches[0] == 11


def test_no_kernel_mixes_the_devices_of_a_split(tmp_path):
    metadata, tensors = tiny.llama_parts(("IQ4_NL", "Q8_0"), width=64, hidden=64, heads=2, head_size=32)
    del tensors["output.weight"]  # so that both devices need the embedding
    file = ModelFile.open(tiny.write_gguf(tmp_path / "tied.gguf", metadata, tensors))
    assert step_on_fake_tensors(file, [1], "q8_0 q4_0") == [[True] * 2, [True] * 2]
    assert step_on_fake_tensors(file, [1, 2]) == [[True] * 4, [True] * 2]


@pytest.mark.parametrize(("architecture", "own_kernel"), [("qwen35moe", "recur"), ("deepseek4", "select_entries")])
def test_experts_on_another_device_and_a_draft_head_are_captured_safely(
    architecture, own_kernel, tmp_path, monkeypatch
):
    from longdraft.runtime.backends.cuda.backend import CudaBackend

    file, cards = tiny.model(tmp_path, architecture, ("Q8_0",)), [FakeCard(0), FakeCard(1)]
    own = sidecars.backbone_of(tiny.sizes_of(architecture), 1)
    head = file if own_kernel == "recur" else sidecars.write_block_drafter(tmp_path / "d.gguf", own, [1, 3], rank=16)
    home, host = map(CudaBackend, cards)
    monkeypatch.setattr(WatchedRunner, "_collect", ModelRunner._collect)
    with FakeTensorMode(allow_non_fake_inputs=True):
        target, drafter = with_head(file, head, home, draft_host=host, host=host, cuts=[2], context=1024)
        driver, tokens = Driver(target), [5] * 1000
        guesser = head_after(driver, drafter, tokens[:901])
        for rows, kept in [(4, 2), (1, 1), (16, 16), (1, 1)]:
            position = driver.sequence.length
            guesser.draft(tokens[: position + 1], 3)
            driver.verify(tokens[:rows], kept)
            guesser.observe(tokens, position, kept)
    here, there = ({name for trace in card.captured for name, *_ in trace} for card in cards)
    assert {own_kernel, "route", "extend"} <= here and "matmul_experts" in there - here


@pytest.mark.parametrize("drafter", ["mtp", "dspark", "reduced dspark"])
def test_a_draft_heads_graphs_read_no_freed_tensor(drafter, tmp_path, monkeypatch):
    from longdraft.runtime.backends.cuda.backend import CudaBackend

    file = head = tiny.model(tmp_path, "qwen35moe" if drafter == "mtp" else "deepseek4", ("Q8_0",))
    if drafter != "mtp":
        own, options = sidecars.backbone_of(tiny.sizes_of("deepseek4"), 1), {"reduced": 64 * ("reduced" in drafter)}
        head = sidecars.write_block_drafter(tmp_path / "d.gguf", own, [1, 3], rank=16, **options)

    def replay_every_graph():
        card = RecordingCard()
        runners = with_head(file, head, CudaBackend(card))
        gc.collect()
        for graph in card.graphs:
            card.replay(graph)
        assert len(card.graphs) == runners[0].captures + runners[1].model.runner.captures

    replay_every_graph()

    # The same check must fail if nothing keeps the captured steps.
    initialize = Program.__init__
    monkeypatch.setattr(
        Program, "__init__", lambda self, *rest: initialize(self, *rest) or self._captured_steps.clear()
    )
    with pytest.raises(FreedMemory):
        replay_every_graph()


NORM_ON_THE_HOST = torch.ones(72)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda layer: layer.source.x[0, 0].item(), "_local_scalar_dense"),
        (lambda layer: layer.source.x.clone(), "clone"),
        (lambda layer: object.__setattr__(layer, "add", not layer.add), "would differ"),
        (lambda layer: object.__setattr__(layer.source, "scale", NORM_ON_THE_HOST), "norm on lazy:1, got cpu"),
    ],
)
def test_the_capture_check_sees_a_planted_fault(small, monkeypatch, fault, message):
    call = Linear.__call__
    monkeypatch.setattr(Linear, "__call__", lambda layer, *rest: (call(layer, *rest), fault(layer)))
    with pytest.raises(Exception, match=message):
        step_on_fake_tensors(small)

"""Legality, resources and capture safety of the CUDA path. Its values are checked in the tests that back ends share."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from runtime.backends.backend import Mailbox
from runtime.errors import RunFailure
from runtime.execution.engine import Engine, EngineSettings
from runtime.models.llama import Llama
from tests.cuda_stand_ins import SeparateMailbox

pytest.importorskip("triton")

SHARED_KIB = {70: 96, 75: 64, 80: 163, 89: 99, 90: 227, 120: 99}  # the most that one program may have


@pytest.mark.parametrize(("target", "flags"), [(90, []), *(pytest.param(n, ["--every-type"], marks=pytest.mark.slow) for n in SHARED_KIB)])
def test_every_kernel_compiles_and_fits(target, flags, request):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda_report", str(target), *flags]
    done = subprocess.run(command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert len({kernel["name"] for kernel in kernels}) == 10
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_KIB[target] * 1024, kernel
        assert kernel["stack"] <= 32 or (target < 80 and kernel["name"] != "matmul"), kernel  # sin and cos take 32
    packed = [kernel for kernel in kernels if kernel["name"] == "matmul" and kernel["options"]["FORMAT"]["low"]]
    assert len({instruction for kernel in packed for instruction in kernel["products"]}) == (target >= 80)
    assert all(kernel["products"] == packed[0]["products"] for kernel in packed)  # the same at every step width


class FakeMailbox(SeparateMailbox):
    send, receive = Mailbox.send, Mailbox.receive


class FakeCard:
    """Holds tensors with no data, on a device that is not the CPU, and keeps a trace of what a step does."""

    device, name, capability = torch.device("lazy:1"), "fake", 90
    mailbox = FakeMailbox

    def __init__(self):
        self.trace, self.captured = [], []

    def launch(self, kernel, grid, *arguments, **options):
        tensors = [x for x in tree_leaves(arguments) if torch.is_tensor(x)]
        assert all(x.device == self.device for x in tensors), kernel
        frozen = [
            (x.untyped_storage()._cdata, x.storage_offset(), x.shape) if torch.is_tensor(x) else x
            for x in tree_leaves(arguments)
        ]
        self.trace.append((kernel.__name__, grid, frozen, options))

    def capture(self, step):
        def trace():
            self.trace = []
            with OnlyViews():
                step()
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


def step_on_fake_tensors(file):
    from runtime.backends.cuda.backend import CudaBackend

    card = FakeCard()
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine = Engine(file, CudaBackend(card), EngineSettings(1024))
        for position, rows, scored in [(0, 300, 1), (300, 1, 1), (301, 16, 16), (305, 17, 0), (1020, 4, 4)]:
            engine.step(position, [5] * rows, scored)
    return card


def test_a_captured_step_stays_on_its_device_and_freezes_nothing_that_changes(mixed):
    assert [len(trace) > 30 for trace in step_on_fake_tensors(mixed).captured] == [True, True]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda llama, logits: logits[0, 0].item(), "_local_scalar_dense"),
        (lambda llama, logits: logits.clone(), "clone"),
        (lambda llama, logits: object.__setattr__(llama.rope, "magnitude", llama.rope.magnitude + 1), "would differ"),
    ],
)
def test_the_capture_check_sees_a_planted_fault(small, monkeypatch, fault, message):
    head = Llama.head
    monkeypatch.setattr(Llama, "head", lambda llama, *rest: (head(llama, *rest), fault(llama, rest[-1])))
    with pytest.raises(Exception, match=message):
        step_on_fake_tensors(small)

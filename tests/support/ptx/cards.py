"""Puts two executed cards where longdraft looks for real ones. The product's own `Card` and probe run on them.

PTX_TARGET is their compute capability: 90, the default, stands for sm_90.
"""

import functools
import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from longdraft.runtime.backends.cuda import device
from longdraft.runtime.engine.loaded_stage import LoadedStage
from longdraft.runtime.planning import cuda_probe, machines
from tests.support.ptx.driver import Driver
from tests.support.ptx.library import CACHE
from tests.support.ptx.mock_cuda import MockCuda

TARGET = int(os.environ.get("PTX_TARGET", 90))
HOOK = Path(__file__).with_name("hook")
_DRIVER_VERSION = 13000

cuda = MockCuda(TARGET)
driver = Driver(cuda)


class _WatchedMailbox(device.PinnedMailbox):
    def send(self, start=0, stop=None):
        super().send(start, stop)
        cuda.note_copy_from(self.host[start:stop])

    def receive(self, stop=None):
        cuda.synchronize()  # a card finishes the copies to it before this one overwrites their source
        super().receive(stop)

    def request(self, stop=None):
        cuda.synchronize()
        super().request(stop)


class _SlowCopyStream(device.CopyStream):
    def copy(self, pinned, target):
        self._stream.copy(pinned, target)


class _CopyingUploadBuffer(device.UploadBuffer):
    def upload(self, nbytes):
        return super().upload(nbytes).clone()  # torch makes no copy from the CPU to the CPU


def _take_over(stage, *arguments, copy=LoadedStage.take_over):
    if stage.backend.name != "cuda":
        cuda.synchronize()  # a copy from a card to the CPU waits for the card
    copy(stage, *arguments)


def _unpinned(make):
    return lambda *arguments, pin_memory, **options: make(*arguments, **options)


_TORCH = SimpleNamespace(
    __version__=torch.__version__,
    version=SimpleNamespace(cuda="13.0"),
    cuda=cuda,
    device=cuda.torch_device,
    uint8=torch.uint8,
    ones=torch.ones,
    zeros=_unpinned(torch.zeros),
    empty=_unpinned(torch.empty),
)


@functools.cache
def _skip_ptxas():
    """The executor needs no machine code. So its kernels have a cache of their own."""
    CUDABackend.make_cubin = lambda self, ptx, *_: ptx.encode()
    triton.runtime.driver.set_active(driver)


@contextmanager
def executed_cards():
    """Within this block, Python processes that are started get executed cards too."""
    _skip_ptxas()
    cuda.forget_copies()
    paths = dict.fromkeys([str(HOOK), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))])
    environment = {"TRITON_CACHE_DIR": str(CACHE / "triton"), "PYTHONPATH": os.pathsep.join(paths)}
    with ExitStack() as stack:
        for patch in (
            mock.patch.dict(os.environ, environment),
            mock.patch.multiple(device, torch=_TORCH, PinnedMailbox=_WatchedMailbox, UploadBuffer=_CopyingUploadBuffer),
            mock.patch.object(device, "CopyStream", _SlowCopyStream),
            mock.patch.object(device, "driver_version", lambda: _DRIVER_VERSION),
            mock.patch.object(cuda_probe, "torch", _TORCH),
            mock.patch.object(machines, "gpu_present", lambda: True),
            mock.patch.object(LoadedStage, "take_over", _take_over),
            mock.patch.object(driver, "edit", None),
        ):
            stack.enter_context(patch)
        yield


@functools.cache
def card_index(capability):
    """Of one more executed card, which only tests know of."""
    return cuda.add_card(capability)

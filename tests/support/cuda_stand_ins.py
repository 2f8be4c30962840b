"""Stand-ins for a card that run no kernel: one records the launches, and one compiles them. `ptx/` runs them."""

from typing import NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_map_only

from longdraft.runtime.backends.backend import Mailbox


class SeparateMailbox(Mailbox):
    """Host and device memory differ, as on a card, so a missing `send` or `receive` shows."""

    def __init__(self, tensor):
        self.tensor, self.host = tensor, np.zeros(tensor.shape, np.int32)

    def send(self, start=0, stop=None):
        self.tensor[start:stop] = torch.from_numpy(self.host[start:stop])

    def receive(self, stop=None):
        self.host[:stop] = self.tensor[:stop].numpy()


class UploadBuffer:
    def __init__(self, nbytes, device):
        self.host, self._device = np.empty(nbytes, np.uint8), device

    def upload(self, nbytes):
        return torch.from_numpy(self.host[:nbytes]).to(self._device, copy=True)

    def wait(self):
        pass


class PassedEvent:
    def synchronize(self):
        pass

    def query(self):
        return True


class StandIn:
    """Does each thing as it is asked, so there is never anything to wait for. It is also its own copy stream."""

    driver_version = 13000

    def wait(self):
        pass

    def event(self):
        return PassedEvent()

    def record(self, event):
        pass

    def wait_for(self, event):
        pass

    def copy_stream(self):
        return self

    def pinned(self, nbytes):
        return torch.empty(nbytes, dtype=torch.uint8)

    def copy(self, pinned, target):
        target.copy_(pinned)

    def condition(self):
        return ""

    def upload_buffer(self, nbytes):
        return UploadBuffer(nbytes, self.device)

    def release_cached_memory(self):
        pass


class FreedMemory(AssertionError):
    pass


class Address:
    """A tensor as a CUDA graph knows it. This does not keep the tensor's memory alive."""

    def __init__(self, tensor):
        self._storage = StorageWeakRef(tensor.untyped_storage())
        self._dtype, self._view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self):
        storage = torch.UntypedStorage._new_with_weak_ptr(self._storage.cdata)
        if storage is None:
            raise FreedMemory(f"a graph reads a freed tensor of {self._dtype} {tuple(self._view[1])}")
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


class Launch(NamedTuple):
    kernel: object
    grid: tuple
    arguments: tuple
    options: dict


class RecordingCard(StandIn):
    """A capture keeps what a CUDA graph keeps: each launch's grid, numbers and addresses. Here no kernel runs."""

    device, name = torch.device("cpu"), "recorder"
    mailbox = SeparateMailbox

    def __init__(self, capability=90):
        self.capability, self._recording = capability, None
        self.graphs = []

    def launch(self, kernel, grid, *arguments, **options):
        if self._recording is not None:
            self._recording.append(Launch(kernel, grid, tree_map_only(torch.Tensor, Address, arguments), options))

    def capture(self, step):
        graph = self._recording = []
        step()
        self._recording = None
        self.graphs.append(graph)
        return lambda: self.replay(graph)

    def replay(self, graph):
        """This fails if a tensor of the graph has been freed."""
        for launch in graph:
            tree_map_only(Address, Address.tensor, launch.arguments)


class CompilingCard(RecordingCard):
    """Compiles every launch for a target, with its real specialization. It takes over Triton's driver for good."""

    name = "compiler"

    def __init__(self, capability):
        import triton

        super().__init__(capability)
        self.kernels = {}
        triton.runtime.driver.set_active(self)

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def launch(self, kernel, grid, *arguments, **options):
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), grid
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        self.kernels[compiled.hash] = compiled, options
        super().launch(kernel, grid, *arguments, **options)

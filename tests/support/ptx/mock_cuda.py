"""The part of `torch.cuda` that longdraft uses, for executed cards. Their tensors are in the CPU's memory.

Kernels run at once. But the mock checks what a card would rely on: the rules of a capture, that a graph's tensors are
alive, and that pinned memory stays as it is until the next wait. A kernel counts as queued until that wait.
"""

from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.support.ptx.launch import CardFault
from tests.support.ptx.streams import CopyStream, Event

NAME = "PTX executor"
_CARDS = 2
_MEMORY = 4 << 30


class Graph:
    """It replays the recorded launches, and does not keep their tensors alive."""

    def __init__(self, cuda):
        self._cuda = cuda
        self._launches = []
        self._storages = {}  # each with a kernel that uses it

    def record(self, launch, tensors):
        self._launches.append(launch)
        self._storages |= {StorageWeakRef(tensor.untyped_storage()): launch.program.name for tensor in tensors}

    def replay(self):
        for storage, kernel in self._storages.items():
            if storage.expired():
                raise CardFault(f"a graph passes a freed tensor to {kernel}")
        for launch in self._launches:
            self._cuda.enqueue(launch)

    def __del__(self):
        self._cuda.graphs_destroyed += 1


class MockCuda:
    """It also serves as the one stream that all kernels run on."""

    def __init__(self, capability):
        self.capabilities = []
        self.graphs_destroyed = 0
        self.multiplying_blocks = 0  # of the last launch: how many blocks reached a dot product
        self._devices = []  # All equal the CPU's device, and are told apart by identity.
        self._current = ContextVar("current_card", default=0)  # each thread has its own
        self._capturing = None
        self._launch_count, self._queued_launches = 0, []
        self._queued_words = []  # pinned memory that has been sent since the last launch
        self._words_in_use = []  # pinned memory that a kernel may still be waiting for, with a copy of it
        for _ in range(_CARDS):
            self.add_card(capability)

    def add_card(self, capability):
        """Return its index. `device_count` counts only the first cards, so commands do not find later ones."""
        self.capabilities.append(capability)
        self._devices.append(torch.device("cpu"))
        return len(self._devices) - 1

    def torch_device(self, kind, index):
        return self._devices[index]

    def enqueue(self, launch, tensors=()):
        if self._capturing:
            self._capturing.record(launch, tensors)
            return
        if self._queued_words:
            self._words_in_use += [(words, words.copy()) for words in self._queued_words]
            self._queued_words = []
        self._launch_count += 1
        self._queued_launches.append(launch)
        self.multiplying_blocks = launch.run()

    def launches_after(self, count):
        """The queued ones, without the first `count` that were ever launched."""
        ended = self._launch_count - len(self._queued_launches)
        return self._queued_launches[max(count - ended, 0) :]

    def record(self, event):
        event.launches = self._launch_count

    def note_copy_from(self, pinned_words):
        self._queued_words.append(pinned_words)

    def forget_copies(self):
        self._queued_launches, self._queued_words, self._words_in_use = [], [], []

    def refuse_during_capture(self, event):
        if self._capturing:
            raise CardFault(f"{event} during a capture")

    def _index(self, device):
        if isinstance(device, int):
            return device
        return next(index for index, each in enumerate(self._devices) if each is device)

    # The rest have torch's names.

    def is_available(self):
        return True

    def device_count(self):
        return _CARDS

    def current_device(self):
        return self._current.get()

    def get_arch_list(self):
        return [f"sm_{capability}" for capability in self.capabilities]

    def get_device_name(self, device):
        return NAME

    def get_device_capability(self, device):
        return divmod(self.capabilities[self._index(device)], 10)

    def mem_get_info(self, device):
        return _MEMORY, _MEMORY

    def empty_cache(self):
        pass

    @contextmanager
    def device(self, device):
        token = self._current.set(self._index(device))
        try:
            yield
        finally:
            self._current.reset(token)

    def current_stream(self, device):
        return self

    def Stream(self, device):
        return CopyStream(self)

    def Event(self, blocking):
        return Event()

    def wait_event(self, event):
        self.refuse_during_capture("a kernel waited for a copy")
        event.synchronize()

    def synchronize(self):
        self.refuse_during_capture("the host waited for the card")
        in_use = self._words_in_use
        self.forget_copies()
        if not all(np.array_equal(words, sent) for words, sent in in_use):
            raise CardFault("pinned memory changed before the wait that ends its copy")

    def CUDAGraph(self):
        return Graph(self)

    @contextmanager
    def graph(self, graph, stream):
        self._capturing, destroyed = graph, self.graphs_destroyed
        try:
            yield
            if self.graphs_destroyed != destroyed:
                self.refuse_during_capture("a graph was destroyed")
        finally:
            self._capturing = None

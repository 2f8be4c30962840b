"""Threads that replay a table of kernel calls, with no Python between the calls. `tile_server.py` has their loop."""

import threading
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from longdraft.runtime.backends.backend import StepAborted
from longdraft.runtime.backends.cpu import tile_server
from longdraft.runtime.backends.cpu.affinity import allowed_cpus, running_on, thread_affinities
from longdraft.runtime.backends.cpu.compiler import Compiled, compiled
from longdraft.runtime.backends.cpu.isa import Isa
from longdraft.runtime.backends.cpu.kernel import SCRATCH_BYTES
from longdraft.runtime.backends.cpu.tile_server import BUSY, CANCEL, CLOSED, FIRST_THREAD, LINE_WORDS, ROW_WORDS


def make_table(calls: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    table = np.zeros((len(calls) + 1, ROW_WORDS), np.int64)
    for row, call in zip(table, calls, strict=False):
        row[: len(call)] = call
    return table


def _aligned_words(count: int) -> NDArray[np.int64]:
    words = np.zeros(count + 16, np.int64)
    return words[-words.ctypes.data % 128 // 8 :][:count]


class _Worker:
    """One thread's line of the state, and its scratch memory."""

    def __init__(self, server: Compiled, state: NDArray[np.int64], number: int) -> None:
        self.state, self._scratch = state, _aligned_words(SCRATCH_BYTES // 8)
        line = state[FIRST_THREAD + number * LINE_WORDS :]
        line[tile_server.NUMBER], line[tile_server.SCRATCH] = number, self._scratch.ctypes.data
        self._call, self._line = partial(server.call, state.ctypes.data), line.ctypes.data

    def serve(self, role: int) -> int:
        return self._call(role, self._line)


def _help(worker: _Worker, wake: threading.Event, cpus: frozenset[int]) -> None:
    with running_on(cpus):
        while wake.wait():
            wake.clear()
            if worker.state[CLOSED]:
                return
            worker.serve(tile_server.HELP)
            while worker.state[BUSY]:
                time.sleep(0)  # whoever holds the last tile may need this core
                worker.serve(tile_server.HELP)


def _close(state: NDArray[np.int64], helpers: list[tuple[threading.Thread, threading.Event]]) -> None:
    state[CLOSED] = 1
    for thread, wake in helpers:
        wake.set()
        if thread is not threading.current_thread():
            thread.join()


class Pool:
    """The calling thread and `threads - 1` helpers, which sleep when there has been no work for a moment."""

    def __init__(self, isa: Isa, threads: int) -> None:
        self._state = _aligned_words(FIRST_THREAD + threads * LINE_WORDS)
        self._state[tile_server.THREADS] = threads
        self._leader, *others = (_Worker(compiled(isa, tile_server.serve), self._state, n) for n in range(threads))
        self._helpers: list[tuple[threading.Thread, threading.Event]] = []
        self.should_abort: Callable[[], bool] | None = None
        weakref.finalize(self, _close, self._state, self._helpers)
        self.affinities = thread_affinities(threads, allowed_cpus())
        for worker, affinity in zip(others, self.affinities[1:], strict=True):
            wake = threading.Event()
            thread = threading.Thread(target=_help, args=(worker, wake, affinity.cpus), daemon=True)
            thread.start()
            self._helpers.append((thread, wake))

    @property
    def shared_atomics(self) -> int:
        """How many atomic operations so far have touched a cache line that other threads use."""
        return int(self._state[FIRST_THREAD + tile_server.SHARED_ATOMICS :: LINE_WORDS].sum())

    def run(self, table: NDArray[np.int64], may_abort: bool = True) -> None:
        self._state[CANCEL], self._state[tile_server.ROW] = 0, table.ctypes.data - 8 * ROW_WORDS
        for _, wake in self._helpers:
            wake.set()
        try:
            with running_on(self.affinities[0].cpus):  # only for now, since the caller's children would inherit it
                self._leader.serve(tile_server.START)
                self._see_through(self.should_abort if may_abort else None)
        except BaseException:  # the helpers must be out of the buffers before anything can free them
            self._state[CANCEL] = 1
            self._see_through()
            raise

    def _see_through(self, should_abort: Callable[[], bool] | None = None) -> None:
        while self._state[BUSY]:
            if should_abort and should_abort():
                raise StepAborted
            if self._leader.serve(tile_server.LEAD) == tile_server.WAS_IDLE:
                time.sleep(0)  # whoever holds the last tile may need this core
        self._leader.serve(tile_server.LEAD)  # Its acquiring load of BUSY makes the helpers' results visible.

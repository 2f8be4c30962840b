"""Threads that replay a table of kernel calls, with no Python between the calls.

Tiles are numbered by one counter that never resets. A thread takes the next ticket only if it belongs to the current
call, and whoever finishes a call's last tile opens the next call. So threads wait for tiles, never for each other,
and a thread that is late or asleep holds nothing up.
"""

import threading
import time
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from longdraft.runtime.backends.backend import StepAborted
from longdraft.runtime.backends.cpu.builder import FUNCTION, I32, I64, Value, Variable
from longdraft.runtime.backends.cpu.compiler import Compiled, compiled
from longdraft.runtime.backends.cpu.isa import Isa
from longdraft.runtime.backends.cpu.kernel import SCRATCH_BYTES, Kernel

ROW_WORDS = 40  # of a table: a kernel's address, then its arguments. A row of zeros ends the table.

# Words of the shared state. Those that different threads write at the same time lie in different cache lines.
_NEXT, _LIMIT, _BASE, _ROW, _DONE, _BUSY, _CANCEL, _CLOSED = 0, 1, 2, 3, 16, 32, 33, 34
_HELP, _LEAD, _START = range(3)
_PATIENCE = 20_000  # idle spins, about a millisecond, before a thread goes back to Python to rest
_TILES_PER_VISIT = 2000  # the leader goes back this often, so that Ctrl-C is seen
# A thread that the system stops within a tile holds up all the others. So it offers its core between tiles, before its
# time slice ends. If no other process wants that core, this costs one system call.
_TURN_NANOSECONDS = 1_200_000


def make_table(calls: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    table = np.zeros((len(calls) + 1, ROW_WORDS), np.int64)
    for row, call in zip(table, calls, strict=False):
        row[: len(call)] = call
    return table


def serve(k: Kernel) -> None:
    """Take tiles until there is reason to return to Python."""
    state, role, scratch = k.parameters

    def read(word: int) -> Value:
        return Value(k, k.ir.load_atomic((state + 8 * word).pointer(I64), "acquire", 8))

    def write(word: int, value: Value) -> None:
        k.ir.store_atomic(value.raw, (state + 8 * word).pointer(I64), "release", 8)

    def call(row: Value, tile: Value) -> Value:
        return Value(k, k.ir.call(row.load(I64).pointer(FUNCTION), [(row + 8).raw, tile.raw, scratch.raw]))

    def clock() -> Value:
        """Nanoseconds within the second. No tile is using the scratch space."""
        k.call("clock_gettime", I32, k.constant(I32, time.CLOCK_MONOTONIC), scratch)
        return (scratch + 8).load(I64)

    def open_next_call() -> None:
        row, tiles = Variable(read(_ROW)), k.variable(I64)
        with k.repeat_while(lambda: tiles.value.equals(0)):
            row.value += 8 * ROW_WORDS
            with k.when(row.value.load(I64).equals(0) | (read(_CANCEL) > 0)):
                write(_BUSY, k.constant(I64))
                tiles.value = k.constant(I64, -1)
            with k.when(tiles.value.equals(0)):
                tiles.value = call(row.value, k.constant(I64, -1))
            with k.when(tiles.value.equals(1)):  # not worth telling the others
                call(row.value, k.constant(I64))
                tiles.value = k.constant(I64)
        with k.when(tiles.value > 0):
            write(_ROW, row.value)
            write(_BASE, read(_LIMIT))
            write(_LIMIT, read(_LIMIT) + tiles.value)

    with k.when(role.equals(_START)):
        write(_BUSY, k.constant(I64, 1))
        open_next_call()
    idle, taken, turn_began = k.variable(I64), k.variable(I64), Variable(clock())
    with k.repeat_while(lambda: idle.value < _PATIENCE):
        with k.when((role > _HELP) & (read(_BUSY).equals(0) | (taken.value > _TILES_PER_VISIT))):
            k.finish()
        ticket = read(_NEXT)
        available = ticket < read(_LIMIT)
        with k.when(~available):
            idle.value += 1
            k.isa.pause(k)
        with k.when(available):
            claim = k.ir.cmpxchg((state + 8 * _NEXT).pointer(I64), ticket.raw, (ticket + 1).raw, "acq_rel", "acquire")
            with k.when(Value(k, k.ir.extract_value(claim, 1))):
                limit = read(_LIMIT)  # the call cannot change until this tile is done
                call(read(_ROW), ticket - read(_BASE))
                done = Value(k, k.ir.atomic_rmw("add", (state + 8 * _DONE).pointer(I64), I64(1), "acq_rel"))
                with k.when((done + 1).equals(limit)):
                    open_next_call()
                idle.value, taken.value = k.constant(I64), taken.value + 1
                with k.when((clock() - turn_began.value + 10**9) % 10**9 > _TURN_NANOSECONDS):
                    k.call("sched_yield", I32)
                    turn_began.value = clock()


def _aligned_words(count: int) -> NDArray[np.int64]:
    words = np.zeros(count + 16, np.int64)
    return words[-words.ctypes.data % 128 // 8 :][:count]


def _help(server: Compiled, state: NDArray[np.int64], wake: threading.Event) -> None:
    scratch = _aligned_words(SCRATCH_BYTES // 8)
    while wake.wait():
        wake.clear()
        if state[_CLOSED]:
            return
        server.call(state.ctypes.data, _HELP, scratch.ctypes.data)
        while state[_BUSY]:
            time.sleep(0)  # whoever holds the last tile may need this core
            server.call(state.ctypes.data, _HELP, scratch.ctypes.data)


def _close(state: NDArray[np.int64], helpers: list[tuple[threading.Thread, threading.Event]]) -> None:
    state[_CLOSED] = 1
    for thread, wake in helpers:
        wake.set()
        if thread is not threading.current_thread():
            thread.join()


class Pool:
    """The calling thread and `threads - 1` helpers, which sleep when there has been no work for a moment."""

    def __init__(self, isa: Isa, threads: int) -> None:
        self._server = compiled(isa, serve)
        self._state, self._scratch = _aligned_words(48), _aligned_words(SCRATCH_BYTES // 8)
        self._addresses = self._state.ctypes.data, self._scratch.ctypes.data
        self._helpers: list[tuple[threading.Thread, threading.Event]] = []
        self.should_abort: Callable[[], bool] | None = None
        weakref.finalize(self, _close, self._state, self._helpers)
        for _ in range(threads - 1):
            wake = threading.Event()
            thread = threading.Thread(target=_help, args=(self._server, self._state, wake), daemon=True)
            thread.start()
            self._helpers.append((thread, wake))

    def run(self, table: NDArray[np.int64]) -> None:
        state, scratch = self._addresses
        self._state[_CANCEL], self._state[_ROW] = 0, table.ctypes.data - 8 * ROW_WORDS
        for _, wake in self._helpers:
            wake.set()
        try:
            self._server.call(state, _START, scratch)
            self._see_through(self.should_abort)
        except BaseException:  # the helpers must be out of the buffers before anything can free them
            self._state[_CANCEL] = 1
            self._see_through()
            raise

    def _see_through(self, should_abort: Callable[[], bool] | None = None) -> None:
        state, scratch = self._addresses
        while self._state[_BUSY]:
            if should_abort and should_abort():
                raise StepAborted
            if self._state[_NEXT] == self._state[_LIMIT]:
                time.sleep(0)
            self._server.call(state, _LEAD, scratch)

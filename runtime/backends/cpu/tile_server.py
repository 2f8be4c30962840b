"""The loop in which each thread takes tiles of a table's kernel calls.

Tiles are numbered by tickets, which never reset. A call's tickets are cut into one contiguous range for each thread.
A thread takes its own range from the front, and then steals from the back of the others. Whoever sees the last tile
done opens the next call. So threads wait for tiles, never for each other, and one that is asleep holds nothing up.

A thread's claims and counts are in its own cache line. Only a steal and the opening of a call are atomic operations
on a line that others use.
"""

import time

from longdraft.runtime.backends.cpu.builder import FUNCTION, I32, I64, Value, Variable
from longdraft.runtime.backends.cpu.kernel import Kernel

ROW_WORDS = 40  # of a table: a kernel's address, then its arguments. A row of zeros ends the table.
LINE_WORDS = 16  # Processors fetch cache lines in pairs.

# The state's first line describes the current call, whose tickets run from _BASE to _LIMIT. _ENDED is the limit of
# the last call that was seen to be done.
_LIMIT, _BASE, ROW, THREADS, BUSY, CANCEL, CLOSED = range(7)
_ENDED = LINE_WORDS
FIRST_THREAD = 2 * LINE_WORDS
# The words of a thread's line. Each of the first three holds the range's first ticket plus a count.
# A smaller value is left over from an earlier call, and means a count of 0.
_CLAIMED, _TAKEN_BY_OWNER, _STOLEN, _DONE, SHARED_ATOMICS, NUMBER, SCRATCH = range(7)

HELP, LEAD, START = range(3)
WAS_IDLE = 1  # what `serve` returns if it has run out of patience
_PATIENCE = 20_000  # idle spins, about a millisecond, before a thread goes back to Python to rest
_SPINS_PER_YIELD = 32  # between two steps, when another process may have more use for the core
_SPINS_BEFORE_STEALING = 100  # of a thread whose range is empty, so that the owners come first
_TILES_PER_VISIT = 2000  # the leader goes back this often, so that Ctrl-C is seen
# A thread that the system stops within a tile holds up all the others. So it offers its core between tiles, before its
# time slice ends. If no other process wants that core, this costs one system call.
_TURN_NANOSECONDS = 1_200_000


class _Words:
    def __init__(self, address: Value) -> None:
        self._k, self._address = address.k, address

    def __getitem__(self, word: int) -> Value:
        return Value(self._k, self._k.ir.load_atomic((self._address + 8 * word).pointer(I64), "acquire", 8))

    def __setitem__(self, word: int, value: Value) -> None:
        self._k.ir.store_atomic(value.raw, (self._address + 8 * word).pointer(I64), "release", 8)

    def swap(self, word: int, old: Value, new: Value) -> Value:
        """Compare and swap. Return whether it succeeded."""
        result = self._k.ir.cmpxchg((self._address + 8 * word).pointer(I64), old.raw, new.raw, "acq_rel", "acquire")
        return Value(self._k, self._k.ir.extract_value(result, 1))


class _Server:
    def __init__(self, k: Kernel) -> None:
        self._k = k
        self._address, self._role, own = k.parameters
        self._state, self._own = _Words(self._address), _Words(own)
        self._threads, self._number, self._scratch = self._state[THREADS], self._own[NUMBER], self._own[SCRATCH]
        self._taken, self._turn_began = k.variable(I64), Variable(self._clock())

    def emit(self) -> None:
        k, state = self._k, self._state
        with k.when(self._role.equals(START)):
            state[BUSY] = k.constant(I64, 1)
            self._open_next_call()
        idle, served = k.variable(I64), k.variable(I64, -1)
        with k.repeat_while(lambda: idle.value < _PATIENCE):
            with k.when((self._role > HELP) & state[BUSY].equals(0)):
                k.finish()
            # _LIMIT is read first. If a new call opens in between, base >= limit, and this thread tries again.
            limit, base = state[_LIMIT], state[_BASE]
            first, end = self._range(self._number, base, limit)
            may_start = (first < end) | (idle.value >= _SPINS_BEFORE_STEALING)
            has_work = (base < limit) & (served.value < limit) & may_start
            with k.when(~has_work):
                idle.value += 1
                k.isa.pause(k)
                with k.when((idle.value % _SPINS_PER_YIELD).equals(0) & state[BUSY].equals(0)):
                    k.call("sched_yield", I32)
            with k.when(has_work):
                self._serve_call(base, limit)
                idle.value, served.value = k.constant(I64), limit
        with k.when(idle.value > 0):
            k.finish(WAS_IDLE)

    def _line(self, thread: Value) -> _Words:
        return _Words(self._address + (thread * LINE_WORDS + FIRST_THREAD) * 8)

    def _range(self, thread: Value, base: Value, limit: Value) -> tuple[Value, Value]:
        first, end = (base + (limit - base) * each // self._threads for each in (thread, thread + 1))
        return first, end

    def _serve_call(self, base: Value, limit: Value) -> None:
        k = self._k
        with k.loop(0, self._threads) as distance:
            thread = (self._number + distance) % self._threads
            line, (first, end) = self._line(thread), self._range(thread, base, limit)
            with k.repeat_while(lambda: line[_CLAIMED].at_least(first) < end):
                with k.when((self._role > HELP) & (self._taken.value > _TILES_PER_VISIT)):
                    k.finish()
                self._offer_core()
                old = line[_CLAIMED]
                with k.when(old.at_least(first) < end), k.when(line.swap(_CLAIMED, old, old.at_least(first) + 1)):
                    self._do_tile(self._claimed_ticket(line, first, end, distance > 0) - base)
        # Of two threads that finish together, at least one then sees the other's count.
        k.ir.fence("seq_cst")
        done = k.variable(I64)
        with k.loop(0, self._threads) as thread:
            done.value += self._line(thread)[_DONE]
        with k.when(done.value.equals(limit) & self._state[_ENDED].equals(base)):
            self._own[SHARED_ATOMICS] += 1
            with k.when(self._state.swap(_ENDED, base, limit)):
                self._open_next_call()

    def _claimed_ticket(self, line: _Words, first: Value, end: Value, is_stolen: Value) -> Value:
        """The claim has reserved one ticket of the range. The call cannot end until that tile is done."""
        k, ticket = self._k, self._k.variable(I64, -1)
        with k.when(~is_stolen):
            ticket.value = line[_TAKEN_BY_OWNER].at_least(first)
            line[_TAKEN_BY_OWNER] = ticket.value + 1
        with k.repeat_while(lambda: ticket.value < 0):
            old = line[_STOLEN]
            with k.when(line.swap(_STOLEN, old, old.at_least(first) + 1)):
                ticket.value = end - 1 - (old.at_least(first) - first)
                self._own[SHARED_ATOMICS] += 2
        return ticket.value

    def _do_tile(self, tile: Value) -> None:
        self._call(self._state[ROW], tile)
        self._own[_DONE] += 1
        self._taken.value += 1

    def _offer_core(self) -> None:
        k = self._k
        with k.when((self._clock() - self._turn_began.value + 10**9) % 10**9 > _TURN_NANOSECONDS):
            k.call("sched_yield", I32)
            self._turn_began.value = self._clock()

    def _open_next_call(self) -> None:
        k, state = self._k, self._state
        row, tiles = Variable(state[ROW]), k.variable(I64)
        with k.repeat_while(lambda: tiles.value.equals(0)):
            row.value += 8 * ROW_WORDS
            with k.when(row.value.load(I64).equals(0) | (state[CANCEL] > 0)):
                state[BUSY] = k.constant(I64)
                tiles.value = k.constant(I64, -1)
            with k.when(tiles.value.equals(0)):
                tiles.value = self._call(row.value, k.constant(I64, -1))
            with k.when(tiles.value.equals(1)):  # not worth telling the others
                self._call(row.value, k.constant(I64))
                tiles.value = k.constant(I64)
        with k.when(tiles.value > 0):
            state[ROW] = row.value
            state[_BASE] = state[_LIMIT]
            state[_LIMIT] += tiles.value

    def _call(self, row: Value, tile: Value) -> Value:
        arguments = (row + 8).raw, tile.raw, self._scratch.raw
        return Value(self._k, self._k.ir.call(row.load(I64).pointer(FUNCTION), arguments))

    def _clock(self) -> Value:
        """Nanoseconds within the second. No tile is using the scratch space."""
        self._k.call("clock_gettime", I32, self._k.constant(I32, time.CLOCK_MONOTONIC), self._scratch)
        return (self._scratch + 8).load(I64)


def serve(k: Kernel) -> None:
    """Take tiles until there is reason to return to Python. It is called with the state, a role and a thread's line."""
    _Server(k).emit()

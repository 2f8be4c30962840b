"""Counts how finely a decoding step is cut for many threads. It needs no machine that has them.

    python -m benchmarks.speed.tiles MODEL.gguf... --threads 32 --depth 8192

One thread runs the step's tiles one by one, and times each kernel call. The table lists the kernels that have fewer
tiles than threads, with their share of that time. The atomic operations are counted on this machine's own cores.
"""

import ctypes
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import typer
from numpy.typing import NDArray

from benchmarks.common.runners import load
from longdraft.runtime.backends.cpu import ops
from longdraft.runtime.backends.cpu.compiler import Compiled, compiled
from longdraft.runtime.backends.cpu.kernel import SCRATCH_BYTES
from longdraft.runtime.backends.cpu.pool import Pool
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.planning.limits import default_threads
from longdraft.runtime.planning.settings import EngineSettings

_KERNEL = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)
_SMALLEST_SHARE = 0.003  # that is listed
_STEPS = 20


class Call(NamedTuple):
    kernel: int  # its address
    tiles: int
    seconds: float


def _one_by_one(table: NDArray[np.int64]) -> Iterator[Call]:
    scratch = np.ones(SCRATCH_BYTES, np.uint8)
    for row in table[:-1]:
        kernel, arguments, address = _KERNEL(int(row[0])), row[1:].ctypes.data, scratch.ctypes.data
        tiles, start = kernel(arguments, -1, address), time.perf_counter()
        for tile in range(tiles):
            kernel(arguments, tile, address)
        yield Call(int(row[0]), tiles, time.perf_counter() - start)


def _step(model: Path, threads: int, depth: int) -> tuple[list[Call], dict[int, str], float]:
    """The calls of one step, the kernels' names, and a step's shared atomic operations. The cache holds zeros."""
    names, calls, pools = {}, list[Call](), set[Pool]()

    def named(*key: Any) -> Compiled:
        names[compiled(*key).address] = key[1].__name__
        return compiled(*key)

    def run(pool: Pool, table: NDArray[np.int64]) -> None:
        pools.add(pool)
        calls[:] = _one_by_one(table)

    with mock.patch.object(ops, "compiled", named):
        runner = load(model, EngineSettings(depth + 256), "cpu", threads, maps=False)
    rows = Rows.committed(depth, [9], 1, history=range(depth))
    with mock.patch.object(Pool, "run", run):
        for _ in range(2):
            runner.step_alone(rows)
    (pool,) = pools
    before = pool.shared_atomics
    for _ in range(_STEPS):
        runner.step_alone(rows)
    return calls, names, (pool.shared_atomics - before) / _STEPS


def main(models: list[Path], threads: int = 32, depth: int = 8192) -> None:
    own = default_threads()
    print(f"| file | time in calls of {threads} tiles or more | other kernels | tiles for {own} threads | atomics |")
    print("|---" * 5 + "|")
    for model in models:
        calls, names, _ = _step(model, threads, depth)
        total, coarse = sum(call.seconds for call in calls), Counter[str]()
        for call in calls:
            if 0 < call.tiles < threads:
                coarse[names[call.kernel]] += round(1e6 * call.seconds / total)
        others = ", ".join(f"`{name}` {n / 1e6:.1%}" for name, n in coarse.most_common() if n / 1e6 > _SMALLEST_SHARE)
        calls, _, atomics = _step(model, own, depth)
        tiles = sum(call.tiles for call in calls if call.tiles > 1)
        print(f"| {model.stem} | {1 - coarse.total() / 1e6:.1%} | {others} | {tiles:,} | {atomics:,.0f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)

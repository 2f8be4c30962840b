"""The processor's peak int8 rate, and the share of it that the matrix product of each weight type reaches.

    python -m benchmarks.speed.peak Q4_K Q6_K Q8_0

The peak is a loop of only the byte multiplications and their additions, on data in the first-level cache.
The loop and the products take turns, and each keeps its fastest round, because a shared processor's speed drifts.
"""

import tempfile
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import typer

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.random_weights import random_matrix, write_gguf
from longdraft.runtime.backends.batch_table import encode
from longdraft.runtime.backends.cpu.backend import CpuBackend
from longdraft.runtime.backends.cpu.builder import I32, I64, LANES, vec
from longdraft.runtime.backends.cpu.compiler import Compiled
from longdraft.runtime.backends.cpu.isa import Group, best_isa
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.pool import make_table
from longdraft.runtime.backends.ops import Batch, Plain
from longdraft.runtime.backends.sizes import BatchShape
from longdraft.runtime.planning.limits import default_threads

_QUADS, _REPEATS, _TILES = 64, 2000, 64
_ROWS, _COLUMNS, _TOKENS = 4096, 2048, 512


@dataclass(frozen=True)
class Work:
    run: Callable[[], object]
    multiplications: int
    keep_alive: object  # owns the code or the tensors whose addresses `run` uses

    def rate(self) -> float:
        """Multiplications in a second, in the fastest of a few runs."""
        return self.multiplications / min(timeit.repeat(self.run, number=1, repeat=3))


def only_multiply(k: Kernel) -> None:
    k.tile(k.constant(I64, _TILES))
    totals = [k.variable(vec(I32)) for _ in range(k.isa.tokens)]
    with k.loop(0, _REPEATS) as repeat:
        start = k.scratch + repeat % 2 * (4 * LANES)  # so that no load can leave the loop
        group = Group(_QUADS, lambda index: (start + index * 4 * LANES).load(vec(I32)), 1, None)
        inputs = [start + token * 4 * _QUADS for token in range(len(totals))]
        for total, new in zip(totals, k.isa.add_group([x.value for x in totals], group, inputs), strict=True):
            total.value = new
    for index, total in enumerate(totals):
        (k.scratch + index * 4 * LANES).store(total.value)


def peak_loop(backend: CpuBackend) -> Work:
    kernel = Compiled(isa := best_isa(), only_multiply)
    multiplications = _TILES * _REPEATS * _QUADS * isa.tokens * 4 * LANES
    return Work(partial(backend.ops.pool.run, make_table([[kernel.address]])), multiplications, kernel)


def product(backend: CpuBackend, type_name: str) -> Work:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        tensors = {"w": (type_name, random_matrix(rng, type_name, _ROWS, _COLUMNS, 1))}
        weight = backend.load(ModelFile.open(write_gguf(Path(folder, "w.gguf"), {}, tensors)).tensors["w"])
    table = backend.constant(np.array(encode([(0, 0, [0] * _TOKENS, 0, 0, 0)]), np.int32))
    batch = Batch(table, backend.zeros(1, 3, dtype="int32"), BatchShape(_TOKENS, 1, False))
    x, out = backend.rows(_TOKENS, _COLUMNS), backend.rows(_TOKENS, _ROWS)
    x.copy_(backend.from_host(rng.standard_normal(x.shape, np.float32)))
    step = partial(backend.ops.linear, batch, Plain(x), [(weight, out)])
    return Work(backend.capture(step), _ROWS * _COLUMNS * _TOKENS, step)


def main(types: list[str], threads: int = default_threads(), rounds: int = 100) -> None:
    backend = CpuBackend(threads, with_torch=False)
    works = [peak_loop(backend), *(product(backend, type_name) for type_name in types)]
    rates_by_round = [[work.rate() for work in works] for _ in range(rounds)]
    peak, *rates = np.max(rates_by_round, axis=0)
    print(f"{backend.description}: {peak / 1e9:.0f} billion multiplications a second")
    for type_name, rate in zip(types, rates, strict=True):
        print(f"| {type_name} | {rate / 1e9:.0f} | {rate / peak:.0%} |", flush=True)


if __name__ == "__main__":
    typer.run(main)

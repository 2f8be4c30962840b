"""The compiler's cache, the thread pool, and the code for processors other than this one."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from longdraft.gguf_loader.blocks import PACKED_TYPES
from longdraft.runtime.backends.cpu import attention, matmul, pool, rope, sample, staging, tile_server
from longdraft.runtime.backends.cpu.builder import I64
from longdraft.runtime.backends.cpu.compiler import Compiled, optimized, target_machine
from longdraft.runtime.backends.cpu.isa import Avx2, Avx512Vnni, Isa, Neon, best_isa
from tests.support.backends import cache_types


@pytest.mark.parametrize(("isa", "instruction"), [(Avx512Vnni(), "vpdpbusd"), (Avx2(), "vpmaddubsw"), (Neon(), "sdot")])
@pytest.mark.parametrize(
    "type_name", [t if t == "Q4_K" else pytest.param(t, marks=pytest.mark.slow) for t in PACKED_TYPES]
)
def test_each_instruction_set_compiles_to_its_vector_instructions(isa, instruction, type_name):
    machine = target_machine(isa, isa.triple)
    kernels = [(matmul.matmul, type_name), (staging.stage, type_name, "Glu")]
    if type_name == "F16":
        kernels += [
            (attention.attention, 64, *cache_types("turbo3 q4_0"), True),
            (rope.rope_and_store, 64, *cache_types("turbo3 q4_0"), True),
            (sample.sample,),
        ]
    listings = [machine.emit_assembly(optimized(machine, isa, "kernel", *kernel)) for kernel in kernels]
    assert (instruction if "Q" in type_name else "fmla" if isa.name == "neon" else "vfmadd") in listings[0]
    assert not any("@PLT" in listing or "\tbl\t" in listing for listing in listings), "a call into the C library"


def test_each_prefetch_setting_reaches_the_machine_code():
    def listing(processor):
        machine = target_machine(isa := Avx512Vnni(processor), isa.triple)
        return machine.emit_assembly(optimized(machine, isa, "kernel", matmul.matmul, "Q4_K"))

    zen_4, zen_5, xeon, unknown = map(listing, ("znver4", "znver5", "icelake-server", "generic"))
    assert ["prefetcht1" in code for code in (zen_4, zen_5, xeon)] == [True, False, False], "only Zen 4 uses L2"
    assert zen_5 != xeon, "Zen 5 prefetches further ahead"
    assert xeon == unknown


def test_the_host_processor_chooses_the_prefetch():
    script = (
        "from llvmlite import binding; binding.get_host_cpu_name = lambda: 'znver4';"
        "from longdraft.runtime.backends.cpu.isa import ISAS; print(ISAS[0].weight_prefetch.cache_level)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2\n"


def test_each_prefetch_setting_has_its_own_cached_kernels(tmp_path, monkeypatch):
    monkeypatch.setenv("LONGDRAFT_CACHE", str(tmp_path))
    for processor in ("znver4", "znver5", "icelake-server", "sapphirerapids"):  # the last two have the default
        isa = Isa()
        isa.weight_prefetch = Avx512Vnni(processor).weight_prefetch
        Compiled(isa, add_previous)
    assert len(list(tmp_path.rglob("add_previous.o"))) == 3


def test_the_pool_asks_the_c_library_only_for_the_time_and_to_yield():
    machine = target_machine(isa := Neon(), isa.triple)  # whose listing names each callee
    listing = machine.emit_assembly(optimized(machine, isa, "kernel", tile_server.serve))
    assert {line.split()[1] for line in listing.splitlines() if "\tbl\t" in line} == {"clock_gettime", "sched_yield"}


def test_a_second_process_compiles_nothing(small_path, tmp_path):
    def run(before):
        script = (
            f"import longdraft.runtime.backends.cpu.compiler as c; {before}; from longdraft.cli.app import main; main()"
        )
        flags = ["-m", small_path, "-p", "hi", "-n", "5", "--seed", "1", "--backend", "cpu", "--no-recover"]
        environment = os.environ | {"LONGDRAFT_CACHE": str(tmp_path)}
        return subprocess.run([sys.executable, "-c", script, *flags], env=environment, capture_output=True)

    assert run("c.optimized = None").returncode == 1
    first, second = run("pass"), run("c.optimized = None")
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, first.stdout)


def add_previous(k):
    """Each tile adds up all of the call before, so a call that starts early or a tile done twice changes the result."""
    source, target, count = k.words(3)
    tile = k.tile(count)
    total = k.variable(I64, 1)
    with k.loop(0, 8) as index:
        total.value += (source + index * 8).load(I64)
    (target + tile * 8).store((target + tile * 8).load(I64) + total.value % 1009)


def chained_calls(counts):
    kernel, cells = Compiled(best_isa(), add_previous), np.zeros((len(counts) + 1, 8), np.int64)
    calls = [[kernel.address, cells[i].ctypes.data, cells[i + 1].ctypes.data, n] for i, n in enumerate(counts)]
    return kernel, cells, pool.make_table(calls)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_calls_run_in_order_and_each_tile_once(threads):
    counts = np.random.default_rng(0).integers(0, 9, 2000).tolist()
    _kernel, cells, table = chained_calls(counts)
    expected, workers = np.zeros_like(cells), pool.Pool(best_isa(), threads)
    for i, count in enumerate(counts):
        expected[i + 1, :count] = (expected[i].sum() + 1) % 1009
    for _ in range(20):
        cells[:] = 0
        workers.run(table)
        assert np.array_equal(cells, expected)


def test_an_interrupt_stops_a_replay_and_leaves_the_pool_usable():
    _kernel, cells, table = chained_calls([8] * 100_000)
    workers = pool.Pool(best_isa(), 2)

    def interrupt_under_way(*_):
        if cells[1, 0] and not cells[-1, 0]:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt_under_way)
    signal.setitimer(signal.ITIMER_REAL, 1e-4, 1e-4)
    with pytest.raises(KeyboardInterrupt):
        for _ in range(100):
            cells[:] = 0
            workers.run(table)
    signal.signal(signal.SIGALRM, before)
    cells[:] = 0
    workers.run(table[-3:])
    assert cells.any(1).nonzero()[0].tolist() == [99_999, 100_000]


def test_helpers_go_to_sleep_when_there_is_no_work():
    _kernel, _, table = chained_calls([8] * 1000)
    before, workers = set(threading.enumerate()), pool.Pool(best_isa(), 3)
    helpers = set(threading.enumerate()) - before
    workers.run(table)
    for _ in range(60_000):
        if all(sys._current_frames()[helper.ident].f_code.co_name == "wait" for helper in helpers):
            return
        time.sleep(0.001)
    pytest.fail("a helper is still spinning")


def test_helpers_end_with_their_pool():
    gc.collect()
    before = set(threading.enumerate())
    workers = pool.Pool(best_isa(), 4)
    helpers = set(threading.enumerate()) - before
    del workers
    assert [helper.is_alive() for helper in helpers] == [False] * 3


def test_an_unwritable_cache_does_not_stop_a_run(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LONGDRAFT_CACHE", str(tmp_path / "file"))
    _kernel, cells, table = chained_calls([1])
    pool.Pool(best_isa(), 1).run(table)
    assert cells[1, 0] == 1

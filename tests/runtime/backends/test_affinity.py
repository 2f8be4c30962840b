"""Which CPUs the threads get, and where the weights go. The machines are made-up copies of Linux's /sys."""

import mmap
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from longdraft.runtime.backends.cpu import numa, pool
from longdraft.runtime.backends.cpu.affinity import Affinity, thread_affinities
from longdraft.runtime.backends.cpu.backend import CpuBackend
from tests.support.backends import same_bits
from tests.support.runs import WatchedRunner, all_logits, random_prompt

MIB = 1 << 20


def machine(root, cores):
    """Each core is its logical CPUs, its node and its highest clock. Return all the CPUs."""
    for cpus, node, clock in cores:
        for cpu in cpus:
            folder = root / f"sys/devices/system/cpu/cpu{cpu}"
            for name in ("topology", "cpufreq", f"node{node}"):
                (folder / name).mkdir(parents=True)
            (folder / "topology/thread_siblings_list").write_text(",".join(map(str, cpus)) + "\n")
            (folder / "cpufreq/cpuinfo_max_freq").write_text(f"{clock}\n")
            (folder / "cpu_capacity").write_text("1024\n")
    return {cpu for cpus, _, _ in cores for cpu in cpus}


FAST_AND_SLOW = [((0, 1), 0, 5400), ((2, 3), 0, 5800), ((4, 5), 0, 5400), ((6,), 0, 4200), ((7,), 0, 4200)]
TWO_SOCKETS = [((cpu, cpu + 8), cpu % 2, 3000) for cpu in range(8)]


@pytest.mark.parametrize(("threads", "cpus"), [(1, {0, 2, 4}), (3, {0, 2, 4}), (4, {0, 2, 4, 6, 7}), (6, set())])
def test_threads_keep_to_one_cpu_of_each_core_and_to_the_fast_cores_if_those_hold_them(tmp_path, threads, cpus):
    assert thread_affinities(threads, machine(tmp_path, FAST_AND_SLOW), tmp_path) == [Affinity(0, cpus)] * threads


def test_the_threads_of_a_node_are_neighbours_and_taskset_limits_the_choice(tmp_path):
    everything = machine(tmp_path, TWO_SOCKETS)
    assert thread_affinities(4, everything, tmp_path) == [(0, {0, 2, 4, 6})] * 2 + [(1, {1, 3, 5, 7})] * 2
    assert thread_affinities(2, {1, 9, 11}, tmp_path) == [(1, {1, 11})] * 2


def test_nothing_is_confined_where_that_would_exclude_no_cpu_or_the_system_does_not_tell(tmp_path):
    assert thread_affinities(2, {0, 1}, tmp_path) == [Affinity()] * 2
    assert thread_affinities(2, machine(tmp_path, [((0,), 0, 1), ((1,), 0, 1)]), tmp_path) == [Affinity()] * 2


def test_a_pool_confines_its_helpers_and_gives_the_caller_its_cpus_back(monkeypatch, small):
    allowed, ids = os.sched_getaffinity(0), random_prompt(20)
    expected = all_logits(WatchedRunner(small, CpuBackend(2)), ids)
    chosen = [Affinity(0, frozenset({min(allowed)})), Affinity(1, frozenset({max(allowed)}))]
    calls, nodes = set(), []
    monkeypatch.setattr(pool, "thread_affinities", lambda *_: chosen)
    monkeypatch.setattr(numa, "_HUGE_PAGE", 64)
    monkeypatch.setattr(numa, "prefer_node", lambda node, _: nodes.append(node))
    real = os.sched_setaffinity

    def record(pid, cpus):
        real(pid, cpus)
        calls.add((threading.current_thread() is threading.main_thread(), frozenset(os.sched_getaffinity(0))))

    monkeypatch.setattr(os, "sched_setaffinity", record)
    assert same_bits(all_logits(WatchedRunner(small, CpuBackend(2)), ids), expected)
    assert calls >= {(True, chosen[0].cpus), (False, chosen[1].cpus)}
    assert os.sched_getaffinity(0) == allowed and set(nodes) == {0, 1}


def test_each_node_gets_its_threads_share_of_a_matrix():
    start = 64 * MIB + 128
    parts = list(numa.parts_by_node(start, 32 * MIB, [0, 0, 0, 2]))
    assert parts == [(0, range(64 * MIB, 88 * MIB)), (2, range(88 * MIB, 96 * MIB))]
    assert list(numa.parts_by_node(start, MIB, [0, 1])) == []


def test_linux_records_the_preferred_node():
    memory = np.frombuffer(mmap.mmap(-1, 4 * MIB), np.uint8)
    start, maps = memory.ctypes.data, Path("/proc/self/numa_maps")
    if not maps.exists() or "Seccomp:\t2" in Path("/proc/self/status").read_text():
        pytest.skip("this system hides NUMA nodes")
    assert numa.prefer_node(0, range(start, start + len(memory)))
    assert f"{start:x} prefer:0" in maps.read_text()

"""Chooses the CPUs of each thread: one logical CPU of each physical core, the fast cores first, by NUMA node.

A thread gets a set of CPUs and not a single one, so that Linux can still spread several processes over the machine.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_AS_FAST = 0.9  # Cores of one kind can differ a little in their highest clock.


class Core(NamedTuple):
    node: int
    cpu: int  # its first logical CPU that this process may use
    speed: int  # in a unit that all cores share. It is 0 if the system does not tell.


class Affinity(NamedTuple):
    node: int = 0
    cpus: frozenset[int] = frozenset()  # empty if the thread may run anywhere


def allowed_cpus() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def physical_cores(allowed: set[int], root: Path = Path("/")) -> list[Core]:
    """In the order of their nodes. The list is empty if the system does not describe them."""
    by_siblings: dict[str, Core] = {}
    for cpu in sorted(allowed):
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        try:
            siblings = (folder / "topology/thread_siblings_list").read_text()
        except OSError:
            return []
        node = next((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), 0)
        by_siblings.setdefault(siblings, Core(node, cpu, _speed(folder)))
    return sorted(by_siblings.values())


def _speed(folder: Path) -> int:
    """Linux tells fast cores from slow ones by their capacity on some processors, and only by their clock on others."""
    speed = 0
    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        with suppress(OSError, ValueError):
            speed = int((folder / name).read_text()) * max(speed, 1)
    return speed


def thread_affinities(threads: int, allowed: set[int], root: Path = Path("/")) -> list[Affinity]:
    """The threads of a node are neighbours, so their tiles are one contiguous part of each matrix."""
    cores = physical_cores(allowed, root)
    if threads > len(cores):
        return [Affinity()] * threads
    slowest_needed = sorted(core.speed for core in cores)[-threads]
    fast = [core for core in cores if core.speed >= _AS_FAST * slowest_needed]
    affinities = []
    for thread in range(threads):
        node = fast[thread * len(fast) // threads].node
        cpus = frozenset(core.cpu for core in fast if core.node == node)
        affinities.append(Affinity(node, frozenset() if cpus == allowed else cpus))
    return affinities


@contextmanager
def running_on(cpus: frozenset[int]) -> Iterator[None]:
    """It confines the calling thread. A CPU that has been taken away from the process costs speed, and not the run."""
    if not cpus:
        yield
        return
    before = os.sched_getaffinity(0)
    with suppress(OSError):
        os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setaffinity(0, before)

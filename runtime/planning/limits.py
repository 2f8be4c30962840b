"""How much memory and how many cores this process may use. Containers, systemd and `ulimit` all set limits."""

import math
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil

# Address space that a run takes beyond its plan: the stacks and heaps of its threads, and the end of its last slab.
_UNPLANNED_ADDRESSES = 768 << 20


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of all above it, since each may have a limit.

    Version 2 has one tree, and version 1 has a tree for each controller.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:  # this is not Linux
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            tree, group = root / "sys/fs/cgroup" / controllers, Path(name.lstrip("/"))
            yield from (tree / each for each in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """The numbers in some files of a group. There are none if a file is missing, or if it says `max`."""
    try:
        return [int(word) for name in names for word in (group / name).read_text().split()]
    except (OSError, ValueError):
        return []


def _free_in_group(group: Path) -> float:
    """Cached files don't count as used, since the system drops them when it must."""
    if numbers := _numbers(group, "memory.max", "memory.current"):
        prefix = ""
    elif numbers := _numbers(group, "memory.limit_in_bytes", "memory.usage_in_bytes"):
        prefix = "total_"
    else:
        return math.inf
    limit, used = numbers
    cached = re.findall(rf"(?m)^{prefix}(?:in)?active_file (\d+)", (group / "memory.stat").read_text())
    return limit - used + sum(map(int, cached))


def _free_addresses() -> float:
    """Under `ulimit -v` and `ulimit -d`."""
    limits = {kind: resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    limits = {kind: limit for kind, limit in limits.items() if limit != resource.RLIM_INFINITY}
    if not limits:
        return math.inf
    import torch  # noqa: F401, since its libraries count against these limits, and their size depends on the build

    used = psutil.Process().memory_info()
    taken = {resource.RLIMIT_AS: used.vms, resource.RLIMIT_DATA: getattr(used, "data", 0)}
    return min(limit - taken[kind] for kind, limit in limits.items()) - _UNPLANNED_ADDRESSES


def limits_mappings() -> bool:
    """Under `ulimit -v`, a mapped file counts in full."""
    return resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY


def free_host_memory(root: Path = Path("/")) -> int:
    in_groups = map(_free_in_group, _groups(root, "memory"))
    return int(max(min(psutil.virtual_memory().available, _free_addresses(), *in_groups), 0))


def usable_cpus(root: Path = Path("/")) -> int:
    """Logical CPUs, within the process's affinity and its groups' quotas."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups(root, "cpu"):
        match _numbers(group, "cpu.max") or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                count = min(count, max(quota // period, 1))
    return count


def default_threads() -> int:
    """One for each physical core that this process may use."""
    usable = usable_cpus()
    return min(usable, psutil.cpu_count(logical=False) or usable)


def longest_load_seconds(nbytes: int) -> float:
    """For a load on another host, which reports no progress. It may read its model at only 5 MB a second."""
    return 600 + nbytes / 5e6

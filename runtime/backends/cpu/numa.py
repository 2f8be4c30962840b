"""Moves each part of a matrix to the NUMA node whose threads multiply it."""

import ctypes
import mmap
import platform
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

_MBIND = {"x86_64": 237, "aarch64": 235}  # the number of the system call, which the C library does not wrap
_MPOL_PREFERRED, _MPOL_MF_MOVE = 1, 2
_HUGE_PAGE = 2 << 20  # Parts end at multiples of this, so that no huge page is split.


def parts_by_node(start: int, nbytes: int, thread_nodes: Sequence[int]) -> Iterator[tuple[int, range]]:
    """Each node, with the addresses of its part. A part's size follows the node's share of the threads."""
    threads, begin = 0, start - start % mmap.PAGESIZE
    for node, own in groupby(thread_nodes):
        threads += len(list(own))
        end = start + nbytes * threads // len(thread_nodes)
        end -= end % _HUGE_PAGE
        if end > begin:
            yield node, range(begin, end)
            begin = end


def prefer_node(node: int, addresses: range) -> bool:
    """Move the pages that are in memory, and place later ones there too. Return whether the system allowed it."""
    if platform.machine() not in _MBIND:
        return False
    mask = (ctypes.c_ulong * (node // 64 + 1))()
    mask[node // 64] = 1 << node % 64
    arguments = addresses.start, len(addresses), _MPOL_PREFERRED, ctypes.addressof(mask), 64 * len(mask) + 1
    words = map(ctypes.c_long, (_MBIND[platform.machine()], *arguments, _MPOL_MF_MOVE))
    return bool(ctypes.CDLL(None).syscall(*words) == 0)


def place(matrix: NDArray[np.uint8], thread_nodes: Sequence[int], is_mapped: bool) -> None:
    """A stack of experts is cut in the same way, so each node holds some of them."""
    if len(set(thread_nodes)) < 2:
        return
    if is_mapped:  # Linux moves a file's pages only once this process has touched them.
        matrix.reshape(-1)[:: mmap.PAGESIZE].max()
    for node, addresses in parts_by_node(matrix.ctypes.data, matrix.nbytes, thread_nodes):
        prefer_node(node, addresses)

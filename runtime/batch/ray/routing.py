"""Chooses the replica for each item, so that prompts with a shared prefix meet in one KV cache.

The driver reads a window of items ahead, sorts it by prompt, and cuts it into one run for each replica. It cuts where
neighbours share the least. A replica that would otherwise have a free slot takes half of the longest queue.
"""

import json
from collections.abc import Hashable, Iterator
from itertools import islice
from os.path import commonprefix
from typing import NamedTuple

from longdraft.runtime.batch.items import Item

_WINDOW_PER_SLOT = 8
_SMALLEST_WINDOW = 256


class _Queued(NamedTuple):
    prompt: str  # in the order in which templates write its parts
    item: Item


def _queued(item: Item) -> _Queued:
    return _Queued(json.dumps([item.fields.get(name) for name in ("tools", "messages", "prompt")]), item)


def _best_cut(queue: list[_Queued], even: int, reach: int) -> int:
    """The index within `reach` of `even` at which the two sides share the shortest prefix."""
    if not 0 < even < len(queue):
        return even

    def cost(cut: int) -> tuple[int, int]:
        return len(commonprefix([queue[cut - 1].prompt, queue[cut].prompt])), abs(cut - even)

    return min(range(max(even - reach, 1), min(even + reach + 1, len(queue))), key=cost)


class Routing:
    def __init__(self, items: Iterator[Item]) -> None:
        self._items = items
        self._returned: list[Item] = []  # by replicas that were lost
        self._queues: dict[Hashable, list[_Queued]] = {}
        self._slots: dict[Hashable, int] = {}
        self._is_input_read = False
        self.unanswered = 0  # of the items that have been read

    @property
    def is_finished(self) -> bool:
        return self._is_input_read and not self.unanswered

    def add_replica(self, replica: Hashable, slots: int) -> None:
        self._queues[replica] = []
        self._slots[replica] = slots

    def remove_replica(self, replica: Hashable, held: list[Item]) -> None:
        self._slots.pop(replica, None)
        self._returned += held + [each.item for each in self._queues.pop(replica, [])]

    def count_answered(self, count: int) -> None:
        self.unanswered -= count

    def fill_queue(self, replica: Hashable, has_free_slot: bool) -> None:
        if not self._queues[replica]:
            self._route_next_window()
        if has_free_slot and not self._queues[replica]:
            longest = max(self._queues.values(), key=len)
            cut = _best_cut(longest, len(longest) // 2, len(longest) // 4)
            self._queues[replica], longest[cut:] = longest[cut:], []

    def take(self, replica: Hashable, count: int) -> list[Item]:
        queue = self._queues[replica]
        taken, queue[:count] = queue[:count], []
        return [each.item for each in taken]

    def _route_next_window(self) -> None:
        slots = sum(self._slots.values())
        size = max(_WINDOW_PER_SLOT * slots, _SMALLEST_WINDOW)
        items, self._returned = self._returned, []
        if sum(map(len, self._queues.values())) < size:  # otherwise a slow replica's queue would grow without end
            fresh = list(islice(self._items, size))
            self._is_input_read = len(fresh) < size
            self.unanswered += len(fresh)
            items += fresh
        window = sorted(map(_queued, items), key=lambda each: each.prompt)
        start, slots_before = 0, 0
        for replica, own_slots in self._slots.items():
            slots_before += own_slots
            reach = len(window) * own_slots // slots // 2
            end = max(_best_cut(window, len(window) * slots_before // slots, reach), start)
            self._queues[replica] += window[start:end]
            start = end

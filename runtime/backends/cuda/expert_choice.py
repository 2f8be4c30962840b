"""Decides which experts a card caches. Routing repeats itself over some tens of tokens, so recent use counts most.

`benchmarks/speed/expert_hits.py` shows what the constants do to a trained model's hit rate.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_DECAY = 0.97  # of an expert's score in each step
_LEAD = 3  # An expert replaces another only if its score is higher by this. One use adds 1.
_MISSES_PER_SWAP = 8  # A swap costs the host about as much as two misses, so swaps are rationed.


class Swap(NamedTuple):
    layer: int
    expert: int
    slot: int


class ExpertChoice:
    """Each layer has the same number of slots. The first experts start in them."""

    def __init__(self, layers: int, experts: int, slots: int) -> None:
        self.slots = slots
        self.hits = self.lookups = 0
        self._slot_of = np.tile(np.where(np.arange(experts) < slots, np.arange(experts), -1), (layers, 1))
        self._scores = np.zeros((layers, experts), np.float32)
        self._unspent_misses = 0

    def places(self) -> NDArray[np.int64]:
        """[layer, expert]. A cached expert's place is its slot. The others follow the slots, in their order."""
        is_missing = self._slot_of < 0
        return np.where(is_missing, self.slots + is_missing.cumsum(1) - 1, self._slot_of)

    def missing(self, layer: int) -> NDArray[np.intp]:
        return np.flatnonzero(self._slot_of[layer] < 0)

    def look_up(self, layer: int, experts: NDArray[np.int32]) -> NDArray[np.bool_]:
        """Count a step's choices, and return which of them are cached."""
        is_hit = self._slot_of[layer][experts] >= 0
        hits = int(np.count_nonzero(is_hit))
        self._scores[layer][experts] += 1  # once for all rows, since they share the reading of an expert
        self.hits += hits
        self.lookups += is_hit.size
        self._unspent_misses += is_hit.size - hits
        return is_hit

    def age(self) -> None:
        self._scores *= _DECAY

    def evict(self, most: int) -> list[Swap]:
        """Empty the slots that other experts deserve, at most one in a layer. Call `admit` before the next call."""
        allowed = min(most, self._unspent_misses // _MISSES_PER_SWAP)
        self._unspent_misses %= _MISSES_PER_SWAP
        is_cached = self._slot_of >= 0
        outside, inside = np.where(is_cached, -np.inf, self._scores), np.where(is_cached, self._scores, np.inf)
        leads = outside.max(1) - inside.min(1)
        swaps = []
        for layer in np.argsort(-leads)[:allowed].tolist():
            if leads[layer] > _LEAD:
                victim = inside[layer].argmin()
                swaps.append(Swap(layer, int(outside[layer].argmax()), int(self._slot_of[layer, victim])))
                self._slot_of[layer, victim] = -1
        return swaps

    def admit(self, swaps: list[Swap]) -> None:
        for layer, expert, slot in swaps:
            self._slot_of[layer, expert] = slot

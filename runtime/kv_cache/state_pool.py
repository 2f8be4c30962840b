"""The one owner of a loaded model's slots, pages and snapshots.

A page's bytes do not depend on who wrote them, so a sequence that reuses a prefix gets the bits that it would alone.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS, PAGE, ceil_div
from longdraft.runtime.engine.checks import GuardError
from longdraft.runtime.engine.state_store import StateStore
from longdraft.runtime.kv_cache.prefix_tree import Page, PrefixTree
from longdraft.runtime.kv_cache.sequence import Sequence
from longdraft.runtime.kv_cache.snapshots import Snapshot, Snapshots
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.request import shared_length


class PrefixHit(NamedTuple):
    """What the pool has of a prompt."""

    length: int  # the tokens that need not be read again
    cached: int  # the tokens that are in the pages. Without recurrent state to match, these can be more.
    pages: list[Page]
    state: Sequence | Snapshot | None = None  # where the recurrent state comes from


class StatePool:
    def __init__(self, store: StateStore, settings: EngineSettings, idle_pages: int | None = None) -> None:
        self.store = store
        self.is_recurrent = store.is_recurrent
        self.tree = PrefixTree(settings.pages, idle_pages)
        self.snapshots = Snapshots(settings.snapshots if self.is_recurrent else 0)
        self.snapshot_seconds = 0.0  # of the quickest so far
        self._context = settings.context
        self._keeps_evicted_states = bool(idle_pages) and self.snapshots.count > 1
        self._free_slots = list(range(settings.slots))  # the least recently used first
        self._slot_states: dict[int, Sequence] = {}  # whose recurrent state each slot holds. A free slot keeps its own.

    @property
    def has_free_slot(self) -> bool:
        return bool(self._free_slots)

    def find(self, tokens: list[int], salt: str = "") -> PrefixHit:
        """The last token is always read again, since it gives the logits."""
        pages, cached = self.tree.match(tokens[:-1], salt)
        if not self.is_recurrent:
            return PrefixHit(cached, cached, pages)
        best = PrefixHit(0, cached, [])
        states: list[Sequence | Snapshot] = [each for each in self._slot_states.values() if not each.is_torn]
        for state in [*states, *self.snapshots.kept]:
            if state.salt == salt and state.state_at <= cached:
                length = min(shared_length(state.tokens, tokens), cached)
                if length >= state.state_at and length > best.length:
                    best = PrefixHit(length, cached, pages[: ceil_div(length, PAGE)], state)
        return best

    def has_room(self, hit: PrefixHit, length: int) -> bool:
        """Whether a sequence of this length can be opened."""
        held_by_others = sum(1 for page in hit.pages[: hit.length // PAGE] if page.holders)
        return self.has_free_slot and self._pages_for(length) - held_by_others <= self.tree.available

    def open(self, tokens: list[int], hit: PrefixHit, salt: str = "") -> Sequence:
        """Start from the hit, which `has_room` has just allowed, with pages for all of `tokens`."""
        state_at = hit.state.state_at if hit.state else hit.length
        sequence = Sequence(
            self._take_slot(hit.state), tokens[: hit.length], state_at, salt=salt, prompt_length=len(tokens)
        )
        self._slot_states[sequence.slot] = sequence
        self._share(sequence, hit.pages[: hit.length // PAGE])
        if hit.length % PAGE:
            self._add_partial_page(sequence, hit.pages[-1])
        self._grow(sequence, self._pages_for(len(tokens)))
        self.publish(sequence)
        return sequence

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Make room for `length` tokens and a draft after them. Return False if the pool is full."""
        count = self._pages_for(length)
        if count > len(sequence.pages):
            if count - len(sequence.pages) > self.tree.available:
                return False
            self._grow(sequence, count)
        written = sequence.pages[len(sequence.tokens) // PAGE]
        if written.holders != 1:
            raise GuardError(f"the pool at position {sequence.length}", "a written page with", "one holder", "more")
        return True

    def publish(self, sequence: Sequence, length: int | None = None) -> None:
        """Let others find the committed tokens, up to `length`. A draft head must have followed them already."""
        length = len(sequence.tokens) if length is None else length
        pages = sequence.pages
        while sequence.published < length:
            index = sequence.published // PAGE
            stop = min(length, (index + 1) * PAGE)
            previous = pages[index - 1] if index else None
            tokens = sequence.tokens[sequence.published : stop]
            pages[index] = self.tree.extend(pages[index], previous, tokens, sequence.salt)
            sequence.page_numbers[index] = pages[index].number
            sequence.published = stop

    def snapshot(self, sequence: Sequence, sparing: Snapshot | None = None) -> Snapshot | None:
        if not (self.snapshots.count and sequence.tokens) or sequence.is_torn:
            return None
        started = time.perf_counter()
        snapshot = self.snapshots.add(
            sequence.tokens, sequence.state_at, sequence.length, sparing, sequence.salt, sequence.prompt_length
        )
        self.store.save_snapshot(sequence.slot, snapshot.index, snapshot.end)
        self.snapshot_seconds = min(self.snapshot_seconds or math.inf, time.perf_counter() - started)
        return snapshot

    def close(self, sequence: Sequence, keeps_tokens: bool = True) -> None:
        """With `keeps_tokens`, a later prompt can reuse its pages and its slot's state until they are needed."""
        self._release(sequence, keeps_tokens)
        self._free_slots.append(sequence.slot)
        if not keeps_tokens:
            del self._slot_states[sequence.slot]

    def forget(self) -> None:
        """Drop all that closed sequences have left."""
        self.tree.forget_idle()
        self.snapshots.kept.clear()
        for slot in self._free_slots:
            self._slot_states.pop(slot, None)

    def load(self, tokens: list[int], fill: Callable[[list[int], int], None], salt: str = "") -> bool:
        """Add idle pages that hold `tokens`, if there is room.

        `fill` gets their numbers, and the index of the first one that it must write. The pool had the earlier ones.
        """
        pages, cached = self.tree.match(tokens, salt)
        shared, count = pages[: cached // PAGE], ceil_div(len(tokens), PAGE)
        if count - sum(1 for page in shared if page.holders) > self.tree.available:
            return False
        loaded = Sequence(-1, tokens, salt=salt)
        self._share(loaded, shared)
        self._grow(loaded, count)
        try:
            fill(loaded.page_numbers, len(shared))
            self.publish(loaded)
        finally:
            self._release(loaded, keeps_tokens=True)
        return True

    def _pages_for(self, length: int) -> int:
        """An MTP head writes one row further than the target's longest step."""
        return ceil_div(min(length + MAX_SPAN_ROWS + 1, self._context), PAGE)

    def _take_slot(self, state: Sequence | Snapshot | None) -> int:
        """Return a free slot that holds the state."""
        if isinstance(state, Sequence) and state.slot in self._free_slots:
            self._free_slots.remove(state.slot)
            return state.slot
        slot = self._free_slots.pop(0)
        if self._keeps_evicted_states and slot in self._slot_states:
            self._keep_evicted(self._slot_states[slot], state)
        if isinstance(state, Sequence):
            self.store.copy_slot(state.slot, slot)
        elif state:
            self.store.restore_snapshot(slot, state.index, state.end)
            self.snapshots.use(state)
        return slot

    def _keep_evicted(self, evicted: Sequence, wanted: Sequence | Snapshot | None) -> None:
        """An ended reply's state is about to be overwritten, and its conversation may yet go on from there."""
        if not isinstance(wanted, Snapshot):
            self.snapshot(evicted)
        elif wanted.state_at < evicted.state_at:  # otherwise the new snapshot could replace the wanted one
            self.snapshot(evicted, sparing=wanted)

    def _share(self, sequence: Sequence, full_pages: list[Page]) -> None:
        for page in full_pages:
            self.tree.hold(page)
            self._append(sequence, page)
        sequence.published = len(full_pages) * PAGE

    def _add_partial_page(self, sequence: Sequence, source: Page) -> None:
        """The sequence will write to this page, so it needs its own."""
        if not source.holders and len(source.tokens) == sequence.length % PAGE:  # it only adds to an idle page
            self.tree.hold(source)
            self._append(sequence, source)
            sequence.published = sequence.length
            return
        page = self.tree.allocate()
        if page.number != source.number:  # the source may be the very page that was evicted
            self.store.copy_page(source.number, page.number)
            if len(source.tokens) > sequence.length % PAGE and sequence.length > PAGE:
                self.tree.demote(source)
        self._append(sequence, page)

    def _grow(self, sequence: Sequence, count: int) -> None:
        while len(sequence.pages) < count:
            self._append(sequence, self.tree.allocate())

    def _append(self, sequence: Sequence, page: Page) -> None:
        sequence.pages.append(page)
        sequence.page_numbers.append(page.number)

    def _release(self, sequence: Sequence, keeps_tokens: bool) -> None:
        for page in reversed(sequence.pages):
            self.tree.release(page, keeps_tokens)
        sequence.pages, sequence.page_numbers = [], []

"""The queue of waiting requests, and the rules that let them into the runner."""

from collections.abc import Iterator
from itertools import islice

from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.kv_cache.sequence import Sequence
from longdraft.runtime.kv_cache.state_pool import PrefixHit, StatePool
from longdraft.runtime.request import shared_length

_WORTH_WAITING = MAX_SPAN_ROWS  # tokens of a shared prefix. Fewer are quicker to read again.


def _shared_prefix(reader: RequestState, follower: RequestState) -> int:
    """A request reads its own last token, since that gives the logits."""
    if reader.cache_salt != follower.cache_salt:
        return 0
    tokens = follower.reusable_tokens
    return min(shared_length(reader.generation.tokens, tokens), len(tokens) - 1)


class Admission:
    """First come, first served. A request lets others pass only while it waits for a prefix that is being read."""

    def __init__(self, pool: StatePool, lookahead: int) -> None:
        """The prompts of the next `lookahead` requests decide where a recurrent model takes snapshots."""
        self.waiting: list[RequestState] = []
        self._pool = pool
        self._lookahead = lookahead
        self._readers: dict[RequestState, tuple[RequestState, int]] = {}  # whom each waits for, and up to what length
        self._blocked: tuple[RequestState, int] | None = None  # the first in line, and the pages that were too few

    def remove(self, request: RequestState) -> None:
        self.waiting.remove(request)
        self._readers.pop(request, None)
        self._blocked = None

    def candidates(self) -> Iterator[RequestState]:
        """The requests to try, in order, for as long as there is a slot and the pool is not full."""
        for request in list(self.waiting):
            if not self._pool.has_free_slot or self._blocked == (request, self._pool.tree.available):
                return
            if not self._is_waiting_for_prefix(request):
                yield request
                if self._blocked and self._blocked[0] is request:
                    return

    def has_room(self, request: RequestState) -> bool:
        hit = self._pool.find(request.reusable_tokens, request.cache_salt)
        return self._pool.has_room(hit, len(request.generation.tokens))

    def admit(self, request: RequestState, running: list[RequestState]) -> Sequence | None:
        tokens = request.generation.tokens
        hit = self._pool.find(request.reusable_tokens, request.cache_salt)
        if self._wait_for_a_reader(request, hit, running):
            return None
        if not self._pool.has_room(hit, len(tokens)):
            self._blocked = request, self._pool.tree.available
            return None
        self.remove(request)
        if self._pool.snapshots.count:
            request.snapshot_stops.add(hit.cached)  # an edited prompt is often edited there again
            later = {_shared_prefix(request, other) for other in islice(self.waiting, self._lookahead)}
            request.snapshot_stops.update(sorted(later)[: max(self._pool.snapshots.count - 1, 1)])
        return self._pool.open(tokens, hit, request.cache_salt)

    def unblock(self) -> None:
        """A request has left the runner, so the first in line may fit now."""
        self._blocked = None

    def _is_waiting_for_prefix(self, request: RequestState) -> bool:
        if request not in self._readers:
            return False
        reader, length = self._readers[request]
        if reader.is_running and reader.needs_prefill and reader.sequence.length < length:
            return True
        del self._readers[request]
        return False

    def _wait_for_a_reader(self, request: RequestState, hit: PrefixHit, running: list[RequestState]) -> bool:
        """Wait if a running request is about to read much more of this prompt than the pool has. Return whether."""
        for reader in running:
            if reader.needs_prefill:
                length = _shared_prefix(reader, request)
                if length > max(hit.length + _WORTH_WAITING, reader.sequence.length):
                    if self._pool.is_recurrent:
                        reader.snapshot_stops.add(length)
                    self._readers[request] = reader, length
                    return True
        return False

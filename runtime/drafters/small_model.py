"""Guesses with a smaller model that has the same vocabulary."""

from collections import deque

from longdraft.runtime.drafters.drafter import Ask, CommittedRows, DraftState, WantsMore
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.engine.rows import Pick, Rows
from longdraft.runtime.engine.stage_state import StageState
from longdraft.runtime.engine.state_store import StateStore
from longdraft.runtime.kv_cache.sequence import Sequence
from longdraft.runtime.kv_cache.state_pool import StatePool
from longdraft.runtime.request import shared_length


class _Follower:
    """The draft model's copy of one request."""

    def __init__(self, sequence: Sequence, tokens: list[int]) -> None:
        self.sequence = sequence
        self.tokens = tokens  # the request's, and then the guesses
        self.certain = len(tokens)  # how many of them are the request's


class SmallModelDrafter:
    """It samples with the target's settings and noise, so where the two models agree, so do their picks.

    It has a pool of its own. A request for which that pool has no room goes without guesses.
    """

    can_stop = True
    can_catch_up = True
    shared_state: StageState | None = None

    def __init__(self, runner: ModelRunner, target_vocabulary: int, least_guess_cost: float = 0) -> None:
        self.runner = runner
        self.least_guess_cost = least_guess_cost
        self._last_stage = runner.stages[-1]
        self._last_stage.prepare_shortlist(runner.settings.graphs)
        self._pool = StatePool(StateStore(runner.states), runner.settings)
        self._shared = min(runner.vocabulary, target_vocabulary)  # either may have more rows of padding
        self._followers: dict[DraftState, _Follower] = {}

    def observe(self, step: list[CommittedRows]) -> None:
        """It reads a prompt chunk by chunk beside the target, and a reply only when it is asked to guess."""
        stops = {}
        for request, position, count, _, is_prefill in step:
            if is_prefill and (follower := self._synced(request)):
                stops[follower] = min(position + count, follower.certain - 1)
        self._read(stops, wants_picks=False)

    def guess(self, asks: list[Ask], wants_more: WantsMore) -> list[list[Pick]]:
        """All requests guess in the same steps. Each leaves when it wants no more."""
        if self._last_stage.shortlist:
            self._last_stage.shortlist.choose_for([ask.request.tokens for ask in asks])
        guesses: dict[DraftState, list[Pick]] = {ask.request: [] for ask in asks}
        active = {follower: ask for ask in asks if (follower := self._synced(ask.request))}
        while active:
            picks = self._read({follower: len(follower.tokens) for follower in active}, wants_picks=True)
            going_on = {}
            for follower, pick in picks.items():
                request, limit = active[follower]
                if pick.token < self._shared and pick.probability >= request.settings.min_probability:
                    guesses[request].append(pick)
                    follower.tokens.append(pick.token)
                    if len(guesses[request]) < limit and wants_more(request, guesses[request]):
                        going_on[follower] = active[follower]
            active = going_on
        return list(guesses.values())

    def close(self, request: DraftState) -> None:
        if follower := self._followers.pop(request, None):
            self._pool.close(follower.sequence)

    def forget(self) -> None:
        self._pool.forget()

    def _own_ids(self, tokens: list[int]) -> list[int]:
        return [token if token < self._shared else 0 for token in tokens]

    def _synced(self, request: DraftState) -> _Follower | None:
        """Forget the rejected guesses. The request's last token is left to be read, since it gives the first guess."""
        follower = self._followers.get(request)
        if follower is None:
            return self._open(request)
        new = self._own_ids(request.tokens[follower.certain :])
        agreed = follower.certain + shared_length(follower.tokens[follower.certain :], new)
        follower.tokens[follower.certain :] = new
        follower.certain = len(follower.tokens)
        follower.sequence.rewind(min(agreed, follower.certain - 1))
        return follower if self._pool.reserve(follower.sequence, follower.certain - 1) else None

    def _open(self, request: DraftState) -> _Follower | None:
        tokens = self._own_ids(request.tokens)
        hit = self._pool.find(tokens, request.sequence.salt)
        if not self._pool.has_room(hit, len(tokens)):
            return None
        sequence = self._pool.open(tokens, hit, request.sequence.salt)
        self.runner.sampler.set(sequence.slot, request.sampler_settings(self.runner.vocabulary), tokens)
        self._followers[request] = _Follower(sequence, tokens)
        return self._followers[request]

    def _read(self, stops: dict[_Follower, int], wants_picks: bool) -> dict[_Follower, Pick]:
        """Feed each follower up to its stop, in as few steps as hold the rows."""
        chunks = {
            each: deque(each.sequence.prefill_rows(each.tokens, stop, self.runner.chunk, each.certain - 1, wants_picks))
            for each, stop in stops.items()
        }
        picks = {}
        while step := self._next_step(chunks):
            outcomes = self.runner.step(list(step.values()))
            for (follower, rows), outcome in zip(step.items(), outcomes, strict=True):
                follower.sequence.commit(rows, len(rows.ids))
                self._pool.publish(follower.sequence, min(follower.sequence.length, follower.certain - 1))
                if outcome.picks:
                    picks[follower] = outcome.picks[0]
        return picks

    def _next_step(self, chunks: dict[_Follower, deque[Rows]]) -> dict[_Follower, Rows]:
        step, room = {}, self.runner.settings.width
        for follower, waiting in chunks.items():
            if waiting and len(waiting[0].ids) <= room:
                step[follower] = waiting.popleft()
                room -= len(step[follower].ids)
        return step

"""All the drafting of one runner. The scheduler calls `propose` before each step, and `observe` after it."""

import time
from collections.abc import Callable

from longdraft.runtime.drafters.drafter import Ask, CommittedRows, DraftModel, DraftState
from longdraft.runtime.drafters.ngram import NgramDrafter
from longdraft.runtime.drafters.tuner import Tuner


class Drafters:
    def __init__(
        self,
        model: DraftModel | None = None,
        reuses_prefixes: bool = False,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """If prefixes are reused, a model that cannot catch up follows every request, or its pages would have holes."""
        self.model = model
        self._follows_all = reuses_prefixes and model is not None and not model.can_catch_up
        self._clock = clock
        self._tuner = Tuner(model, clock)

    def open(self, request: DraftState) -> None:
        settings = request.settings
        if settings.ngram and not request.lookup:
            request.lookup = NgramDrafter(settings.ngram_size, settings.ngram_min)
        request.uses_model = self.model is not None and (settings.model > 0 or self._follows_all)
        if self._follows_all:
            request.most_tokens = None  # later requests also gain from its reading of the prompt
        if settings.tunes:
            self._tuner.open(request)

    def close(self, request: DraftState) -> list[str]:
        """Return remarks for the user."""
        if self.model:
            self.model.close(request)
        return self._tuner.close(request) if request.settings.tunes else []

    def forget(self) -> None:
        """Drop all that earlier requests have left or taught. No request may be open."""
        self._tuner = Tuner(self.model, self._clock)
        if self.model:
            self.model.forget()

    def propose(self, asks: list[Ask], rows: int, spare_rows: int) -> list[list[int]]:
        """The step has `rows` rows without drafts, and room for `spare_rows` more."""
        if not any(ask.request.lookup or ask.request.uses_model or ask.request.settings.tunes for ask in asks):
            return [[] for _ in asks]
        tuned = [ask for ask in asks if ask.request.settings.tunes]
        fixed = [ask for ask in asks if not ask.request.settings.tunes]
        drafts = self._propose_fixed(fixed, spare_rows // len(asks)) if fixed else {}
        if tuned:
            taken = sum(map(len, drafts.values()))
            proposed = self._tuner.propose(tuned, rows + taken, spare_rows - taken)
            drafts.update(zip([ask.request for ask in tuned], proposed, strict=True))
        return [drafts.get(ask.request, []) for ask in asks]

    def observe(self, step: list[CommittedRows], rows: int, seconds: float) -> None:
        """The target has run a step of `rows` rows, drafts included, in so many seconds."""
        self._tuner.saw_decoding(step, rows, seconds)
        followed = [fed for fed in step if fed.request.uses_model]
        if self.model and followed:
            start = self._clock()
            self.model.observe(followed)
            seconds_per_row = (self._clock() - start) / sum(fed.kept for fed in followed)
            for fed in followed:
                if fed.is_prefill and fed.request.settings.tunes:
                    self._tuner.saw_prefill(fed, seconds / rows, seconds_per_row)
        for fed in step:
            if fed.is_prefill and fed.request.lookup:  # indexing a whole prompt at once would stall the other requests
                fed.request.lookup.follow(fed.request.tokens, fed.position + fed.kept)

    def _propose_fixed(self, asks: list[Ask], share: int) -> dict[DraftState, list[int]]:
        """The n-grams come first, and then the model. A draft counts only if it is as long as the settings ask."""
        drafts, for_the_model = {}, []
        for request, limit in asks:
            settings, limit = request.settings, min(limit, share)
            draft = request.lookup.propose(request.tokens, min(limit, settings.ngram)) if request.lookup else []
            if draft and len(draft) >= settings.shortest:
                drafts[request] = draft
            elif request.uses_model and min(limit, settings.model):
                for_the_model.append(Ask(request, min(limit, settings.model)))
        if self.model and for_the_model:
            guesses = self.model.guess(for_the_model, lambda request, picks: True)
            for (request, _), picks in zip(for_the_model, guesses, strict=True):
                if len(picks) >= request.settings.shortest:
                    drafts[request] = [pick.token for pick in picks]
        return drafts

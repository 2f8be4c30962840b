"""`--spec-type auto`: picks each sequence's drafter and draft length, none included, for the most tokens per second.

One tuner serves all sequences, so drafts get shorter by themselves as the steps fill up. The constants here, in
`odds`, in `probing` and in `costs` were fitted to `tests/data/traces.jsonl`.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from longdraft.runtime.drafters.costs import Costs
from longdraft.runtime.drafters.drafter import Ask, CommittedRows, DraftModel, DraftState
from longdraft.runtime.drafters.earlier_replies import EarlierReplies
from longdraft.runtime.drafters.odds import Odds
from longdraft.runtime.drafters.prices import Prices, best_rate
from longdraft.runtime.drafters.probing import Probing
from longdraft.runtime.engine.rows import Pick

_RECENT = 0.15  # the weight of one step in the rate
_VERIFIED = 0.5  # the share of a whole block's guesses that will be worth a row; the doubtful ones are cut for free
_LIKELY_SAVING = 0.3  # of a reply's time, by a model that has not been tried
_PROMPT_ROWS_PER_STEP = 16  # a guess, until a step has been timed
_CATCHING_UP = 17  # after more tokens than this, a draft's time is mostly that of reading them
_EVIDENCE_OF_FORCED = math.log(64)  # within an n-gram draft, a forced token counts as a very long match
_FIRST_GUESSES = 2  # in a draft, until the model has been timed


class _Draft(NamedTuple):
    odds: Odds
    tokens: list[int]
    evidence: list[float]  # for each token

    def reaches(self) -> list[float]:
        reaches, reach = [], 1.0
        for evidence in self.evidence:
            reach *= self.odds.chance(evidence)
            reaches.append(reach)
        return reaches


@dataclass
class _Tuning:
    """What the tuner knows of one request."""

    ngram: Odds
    model: Odds
    reply_start: int  # the tokens that it had when it was opened
    drafts: list[_Draft] = field(default_factory=list)  # the next tokens will judge them, verified or not
    chosen: _Draft | None = None
    worth: float = 0  # of the chosen draft
    model_length: int = 0  # the tokens that the model has read
    steps: int = 0
    paused_steps: int = 0
    skips_the_model: bool = False


def _evidence(pick: Pick) -> float:
    chance = min(max(pick.probability, 0.01), 0.995)
    return math.log(chance / (1 - chance))


class Tuner:
    def __init__(self, model: DraftModel | None, clock: Callable[[], float]) -> None:
        self._model = model
        self._clock = clock
        self._costs = Costs(model.least_guess_cost if model else 0)
        self._probing = Probing(self._costs)
        self._ngram_odds = Odds(-2, 1.25)  # a request starts from those of the last one that ended
        self._model_odds = Odds(0, 0.5)
        self._forced_odds = Odds(3, 0)  # The model may still split the forced text into other tokens.
        self._earlier_replies = EarlierReplies()
        self._open: dict[DraftState, _Tuning] = {}
        self._recent_tokens = 1.0  # for each row of the step without its drafts
        self._recent_cost = 1.0  # as a multiple of that step's
        self._drafting_cost = 0.0  # of the current step

    def open(self, request: DraftState) -> None:
        if not self._open:
            self._probing.restart()
            self._recent_tokens = self._recent_cost = 1.0
        self._open[request] = _Tuning(copy.copy(self._ngram_odds), copy.copy(self._model_odds), len(request.tokens))

    def close(self, request: DraftState) -> list[str]:
        """Return remarks for the user."""
        tuning = self._open.pop(request)
        self._ngram_odds, self._model_odds = tuning.ngram, tuning.model
        if request.lookup:
            self._earlier_replies.add(request.salt, request.tokens[tuning.reply_start :])
        if tuning.skips_the_model:
            return ["the drafter was not used: reading the prompt would have cost more than it could save"]
        if request.settings.model and tuning.paused_steps > max(0.8 * tuning.steps, 50):
            return ["the drafter was paused most of the time, since it cost more than it saved"]
        return []

    def propose(self, asks: list[Ask], rows: int, spare_rows: int) -> list[list[int]]:
        """The step has `rows` rows without these drafts, and room for `spare_rows` more."""
        found = {request: draft for request, limit in asks if (draft := self._look_up(request, limit))}
        # An n-gram guess that is left out now is offered again in the next step, at no cost. So time is worth at least
        # what these drafts give at their best length.
        offered = best_rate(self._costs, [draft.reaches() for draft in found.values()], rows)
        prices = Prices(self._costs, max(self._recent_tokens / self._recent_cost, offered), rows, len(asks))
        self._drafting_cost = 0
        for request, draft in found.items():
            self._offer(request, draft, prices)
        if self._model:
            self._ask_the_model(self._model, [ask for ask in asks if ask.request.uses_model], prices)
        chosen = [self._open[ask.request].chosen for ask in asks]
        reaches = [draft.reaches() if draft else [] for draft in chosen]
        lengths = prices.best_lengths(reaches, [ask.request.settings.shortest for ask in asks], spare_rows)
        return [draft.tokens[:length] if draft else [] for draft, length in zip(chosen, lengths, strict=True)]

    def saw_decoding(self, step: list[CommittedRows], rows: int, seconds: float) -> None:
        """The step had `rows` rows, with its drafts and its prompt chunks."""
        decoded = [(fed, self._open[fed.request]) for fed in step if not fed.is_prefill and fed.request in self._open]
        if not decoded:
            return
        # A prompt chunk has no logits, and a reply's first step touches fresh memory. Neither time is typical.
        if len(decoded) == len(step) and all(tuning.steps > 1 for _, tuning in decoded):
            self._costs.saw_step(rows, seconds)
        undrafted_rows = sum(fed.kept if fed.is_prefill else 1 for fed in step)
        undrafted_cost, cost = self._costs.steps([undrafted_rows, rows])
        cost += self._drafting_cost
        tokens = sum(fed.kept for fed in step) / undrafted_rows
        self._recent_tokens += _RECENT * (tokens - self._recent_tokens)
        self._recent_cost += _RECENT * (cost / undrafted_cost - self._recent_cost)
        used_the_model = any(tuning.chosen and tuning.chosen.odds is tuning.model for _, tuning in decoded)
        self._probing.saw_step(tokens * undrafted_cost, tokens * undrafted_cost - cost if used_the_model else 0)
        for fed, tuning in decoded:
            if tuning.drafts:
                self._judge(tuning, fed.request.tokens[fed.position + 1 :])

    def saw_prefill(self, fed: CommittedRows, target_seconds: float, model_seconds: float) -> None:
        """The times are for one row. After the first chunk, drop a model whose reading cannot pay off in the reply."""
        request, tuning = fed.request, self._open[fed.request]
        end = fed.position + fed.kept
        if not tuning.model_length and request.most_tokens is not None:
            step_seconds = self._costs.seconds or target_seconds * _PROMPT_ROWS_PER_STEP
            unread = len(request.tokens) - end - 1
            if model_seconds * unread > request.most_tokens * step_seconds * _LIKELY_SAVING:
                request.uses_model = False
                tuning.skips_the_model = True
        tuning.model_length = end + 1

    def _judge(self, tuning: _Tuning, new_tokens: list[int]) -> None:
        for draft in tuning.drafts:
            for guess, evidence, token in zip(draft.tokens, draft.evidence, new_tokens, strict=False):
                draft.odds.learn(evidence, guess == token)
                if guess != token:
                    break
                if draft.odds is tuning.model:
                    self._probing.saw_right_guess()

    def _look_up(self, request: DraftState, limit: int) -> _Draft | None:
        tuning = self._open[request]
        tuning.steps += 1
        tuning.drafts, tuning.chosen, tuning.worth = [], None, 0
        if not request.lookup:
            return None
        limit = min(limit, request.settings.ngram)
        own, earlier = (
            request.lookup.match(request.tokens, limit),
            self._earlier_replies.match(request.salt, request.tokens, limit),
        )
        matched, found = earlier if earlier[0] > own[0] else own
        forced = request.forced_tokens()[:limit]
        if forced and found[: len(forced)] != forced:
            return _Draft(self._forced_odds, forced, [0] * len(forced))
        evidence = [math.log(matched + index) for index in range(len(found))]
        evidence[: len(forced)] = [_EVIDENCE_OF_FORCED] * len(forced)
        return _Draft(tuning.ngram, found, evidence) if found else None

    def _offer(self, request: DraftState, draft: _Draft, prices: Prices) -> None:
        tuning = self._open[request]
        tuning.drafts.append(draft)
        worth = prices.best_worth(draft.reaches(), request.settings.shortest)
        if worth > tuning.worth or not tuning.chosen:
            tuning.chosen, tuning.worth = draft, worth

    def _outlook(self, odds: Odds, made: int, reach: float, limit: int, prices: Prices) -> tuple[float, int]:
        """The worth of the model's best longer draft, and its length. `reach` is that of the last guess made."""
        verified = 1 if self._model and self._model.can_stop else _VERIFIED
        best, gain = (0.0, made), 0.0
        for count in range(made + 1, limit + 1):
            reach *= odds.usual
            gain += reach
            price = verified * (prices.verify[count] - prices.verify[made]) + prices.draft[count] - prices.draft[made]
            best = max(best, (gain - price, count))
        return best

    def _plan(self, model: DraftModel, asks: list[Ask], prices: Prices) -> list[Ask]:
        """The requests that take part in the model's round, each with the limit that the model gets."""
        planned, paused = [], []
        surplus, longest = 0.0, 0
        for request, limit in asks:
            tuning, shortest = self._open[request], request.settings.shortest
            limit = min(limit, request.settings.model)
            if model.can_stop and self._costs.drafts_seen < 2:  # its cost is not known yet
                limit = min(limit, max(_FIRST_GUESSES, shortest))
            worth, length = self._outlook(tuning.model, 0, 1, limit, prices)
            ask = Ask(request, limit if model.can_stop else max(length, min(max(shortest, 1), limit)))
            if not length:
                tuning.paused_steps += 1
                if limit:
                    paused.append(ask)
            elif worth > tuning.worth:
                planned.append(ask)
                surplus += worth - tuning.worth
                longest = max(longest, length)
        if planned and surplus <= prices.unshared(longest, len(planned)):
            planned = []
        if paused and self._probing.is_due(self._unread(paused) if model.can_catch_up else 0):
            for ask in paused:
                self._open[ask.request].model.loosen()
            planned += paused
        return planned

    def _unread(self, asks: list[Ask]) -> int:
        return sum(len(ask.request.tokens) - self._open[ask.request].model_length for ask in asks)

    def _ask_the_model(self, model: DraftModel, asks: list[Ask], prices: Prices) -> None:
        planned = self._plan(model, asks, prices)
        if not planned:
            return
        limits = dict(planned)

        def wants_more(request: DraftState, picks: list[Pick]) -> bool:
            if len(picks) < request.settings.shortest:
                return True
            odds = self._open[request].model
            reach = math.prod(odds.chance(_evidence(pick)) for pick in picks)
            return self._outlook(odds, len(picks), reach, limits[request], prices)[1] > len(picks)

        start = self._clock()
        guesses = model.guess(planned, wants_more)
        seconds = self._clock() - start
        made = max(1, *map(len, guesses)) if model.can_stop else max(limits.values())
        self._saw_round(planned, made, seconds)
        for (request, _), picks in zip(planned, guesses, strict=True):
            tuning = self._open[request]
            tuning.model_length = len(request.tokens)
            if picks:
                draft = _Draft(tuning.model, [pick.token for pick in picks], list(map(_evidence, picks)))
                self._offer(request, draft, prices)

    def _saw_round(self, planned: list[Ask], guesses: int, seconds: float) -> None:
        costs, unread = self._costs, self._unread(planned)
        self._probing.saw_draft()
        if unread < _CATCHING_UP * len(planned) or not (self._model and self._model.can_catch_up):
            costs.saw_draft(guesses, len(planned), seconds)
        elif costs.seconds:
            guessing = costs.draft[guesses] * costs.step(len(planned))
            self._probing.saw_catching_up(unread, max(seconds / costs.seconds - guessing, 0))
        self._drafting_cost = costs.draft[guesses] * costs.step(len(planned))

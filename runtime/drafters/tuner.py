"""`--spec-type auto`: picks each step's drafter and length, none included, for the most tokens per second.

Costs are in plain steps. At the recent rate of tokens per cost, a choice is worth the tokens that it is expected to
add, less those that its time would have given anyway. The constants here, in `odds` and in `costs` were fitted
to `tests/stored/traces.jsonl`.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from runtime.drafters.costs import Costs
from runtime.drafters.drafter import Guesser
from runtime.drafters.ngram import NgramDrafter
from runtime.drafters.odds import Odds
from runtime.execution.engine import Pick

_PROBING_SHARE, _LONGEST_BACKOFF = 0.02, 8  # of the time, while a model is paused; it is divided by the backoff
_RECENT = 0.15  # the weight of one step in the rate
_VERIFIED = 0.5  # the share of a whole block's guesses that will be worth a row; the doubtful ones are cut for free
_LIKELY_SAVING = 0.3  # of a reply's time, by a model that has not been tried
_PROMPT_ROWS_PER_STEP = 16  # a guess, until a step has been timed
_CATCHING_UP = 17  # after more tokens than this, a draft's time is mostly that of reading them
_FIRST_GUESSES = 2  # in a draft, until the model has been timed
_READ_PER_GUESS = 8  # tokens that a model reads in the time of one guess, until its reading has been timed
_FIRST_ALLOWANCE, _ALLOWANCE_PER_TOKEN = 4, 0.012  # plain steps that a paused model may spend on catching up


@dataclass
class Experience:
    """It outlasts a reply."""

    costs: Costs = field(default_factory=Costs)
    ngram: Odds = field(default_factory=lambda: Odds(-2, 1.25))
    model: Odds = field(default_factory=lambda: Odds(0, 0.5))
    reading: float | None = None  # plain steps that the model takes to read one token that it skipped


class DraftLimits(NamedTuple):
    ngram: int
    model: int
    shortest: int = 0
    prompt: int = 0  # tokens
    reply: int | None = None  # the most tokens that a model's reading of the prompt can pay off in


class _Guess(NamedTuple):
    token: int
    evidence: float


def _evidence(pick: Pick) -> float:
    chance = min(max(pick.probability, 0.01), 0.995)
    return math.log(chance / (1 - chance))


class Tuner:
    def __init__(
        self,
        ngrams: NgramDrafter,
        model: Guesser | None,
        limits: DraftLimits,
        experience: Experience,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._ngrams, self._model, self._limits, self._known, self._clock = ngrams, model, limits, experience, clock
        self._costs, self._tokens, self._cost = experience.costs, 1.0, 1.0
        self._open: list[tuple[Odds, list[_Guess]]] = []  # guesses that the next tokens will judge, verified or not
        self._length = self._model_length = self._verified = 0
        self._since, self._spent = clock(), 0.0
        self._idle, self._backoff = 0, 1
        self._steps = self._paused_steps = 0
        self._skips_the_model = self._used_the_model = False
        self._allowance: float = _FIRST_ALLOWANCE  # it grows by what the model's drafts save

    def follow(self, tokens: list[int]) -> None:
        if not self._model:
            return
        start = self._clock()
        self._model.follow(tokens)
        reading, own, limits = start - self._since, self._clock() - start, self._limits
        if not self._model_length and limits.reply is not None and len(tokens) < limits.prompt:
            step = self._costs.seconds or reading / len(tokens) * _PROMPT_ROWS_PER_STEP
            if own / len(tokens) * (limits.prompt - len(tokens)) > limits.reply * step * _LIKELY_SAVING:
                self._model, self._skips_the_model = None, True
        self._model_length = len(tokens)

    def propose(self, tokens: list[int], limit: int) -> list[int]:
        self._review(tokens)
        matched, found = self._ngrams.match(tokens, min(limit, self._limits.ngram))
        guesses = [_Guess(token, math.log(matched + i)) for i, token in enumerate(found)]
        self._open, self._spent = [(self._known.ngram, guesses)], 0
        worth, count = self._best_cut(self._known.ngram, guesses)
        self._used_the_model = False
        if self._model and (own := self._ask_the_model(self._model, tokens, min(limit, self._limits.model), worth)):
            self._open.append((self._known.model, own))
            if (cut := self._best_cut(self._known.model, own))[0] > worth:
                guesses, count, self._used_the_model = own, cut[1], True
        self._length, self._verified, self._since = len(tokens), count, self._clock()
        self._steps += 1
        return [guess.token for guess in guesses[:count]]

    def remarks(self) -> list[str]:
        if self._skips_the_model:
            return ["the drafter was not used: reading the prompt would have cost more than it could save"]
        is_paused = self._limits.model and self._paused_steps > max(0.8 * self._steps, 50)
        return ["the drafter was paused most of the time, since it cost more than it saved"] * bool(is_paused)

    def _review(self, tokens: list[int]) -> None:
        if not self._steps:
            return
        if self._steps > 1:  # the first step touches fresh memory
            self._costs.saw_step(self._verified, self._clock() - self._since)
        new = tokens[self._length :]
        self._tokens += _RECENT * (len(new) - self._tokens)
        self._cost += _RECENT * (self._costs.step[self._verified] + self._spent - self._cost)
        self._allowance += _ALLOWANCE_PER_TOKEN * len(new)
        if self._used_the_model:
            self._allowance += max(len(new) - self._costs.step[self._verified] - self._spent, 0)
        for odds, guesses in self._open:
            for guess, token in zip(guesses, new, strict=False):
                odds.learn(guess.evidence, guess.token == token)
                if guess.token != token:
                    break
                if odds is self._known.model:
                    self._backoff = 1

    @property
    def _rate(self) -> float:
        return max(self._tokens / self._cost, 1)

    def _best_cut(self, odds: Odds, guesses: list[_Guess]) -> tuple[float, int]:
        """How many of the guesses to verify, after what that is worth."""
        gains = accumulate(accumulate((odds.chance(guess.evidence) for guess in guesses), mul))
        step, rate, shortest = self._costs.step, self._rate, self._limits.shortest
        return max([(0.0, 0), *((x - rate * (step[n] - 1), n) for n, x in enumerate(gains, 1) if n >= shortest)])

    def _outlook(self, made: int, reach: float, limit: int) -> tuple[float, int]:
        """The worth of the best longer draft, and its length. `reach` is the chance that those made are all right."""
        step, draft, rate, usual = self._costs.step, self._costs.draft, self._rate, self._known.model.usual
        best, gain, verified = (0.0, made), 0.0, 1 if self._model and self._model.can_stop else _VERIFIED
        for count in range(made + 1, limit + 1):
            reach *= usual
            gain += reach
            cost = verified * (step[count] - step[made]) + draft[count] - draft[made]
            best = max(best, (gain - rate * cost, count))
        return best

    def _ask_the_model(self, model: Guesser, tokens: list[int], limit: int, to_beat: float) -> list[_Guess]:
        if self._costs.drafts_seen < 2 and model.can_stop:  # its cost is not known yet
            limit = min(limit, max(_FIRST_GUESSES, self._limits.shortest))
        worth, planned = self._outlook(0, 1, limit)
        self._paused_steps += not planned
        behind = len(tokens) - self._model_length
        if limit and not planned and self._is_time_to_probe(behind if model.can_stop else 0):
            planned = 1
        elif worth <= to_beat:
            model.pause(tokens)
            return []

        def wants_more(picks: list[Pick]) -> bool:
            reach = math.prod(self._known.model.chance(_evidence(pick)) for pick in picks)
            return len(picks) < self._limits.shortest or self._outlook(len(picks), reach, limit)[1] > len(picks)

        start, self._idle = self._clock(), 0
        picks = model.guess(
            tokens, limit if model.can_stop else max(planned, min(self._limits.shortest, limit)), wants_more
        )
        made = max(len(picks), 1) if model.can_stop else planned
        if behind < _CATCHING_UP:
            self._costs.saw_draft(made, self._clock() - start)
        elif self._costs.seconds:
            catching_up = max((self._clock() - start) / self._costs.seconds - self._costs.draft[made], 0)
            self._allowance -= catching_up
            self._known.reading = catching_up / behind
        self._model_length, self._spent = len(tokens), self._costs.draft[made]
        return [_Guess(pick.token, _evidence(pick)) for pick in picks]

    def _is_time_to_probe(self, unread: int) -> bool:
        """A paused model must first read all that it skipped. Probing less often does not make that cheaper."""
        self._idle += 1
        if self._idle < self._backoff * self._costs.draft[1] / _PROBING_SHARE:
            return False
        reading = self._costs.draft[1] / _READ_PER_GUESS if self._known.reading is None else self._known.reading
        if unread * reading > max(self._allowance, 0):
            return False
        self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)
        self._known.model.loosen()
        return True

"""Decides when a paused draft model gets another try."""

import math

from longdraft.runtime.drafters.costs import Costs

_PROBING_SHARE = 0.02  # of the time, while the model is paused. It is divided by the backoff.
_LONGEST_BACKOFF = 8
_READ_PER_GUESS = 8  # tokens that a model reads in the time of one guess, until its reading has been timed
_FIRST_ALLOWANCE = 4  # plain steps that a paused model may spend on catching up
_ALLOWANCE_PER_STEP = 0.012  # and what each plain step adds to those


class Probing:
    """A paused model must first read all that it skipped. Probing less often does not make that cheaper."""

    def __init__(self, costs: Costs) -> None:
        self._costs = costs
        self._reading: float | None = None  # plain steps that the model takes to read one token
        self.restart()

    def restart(self) -> None:
        self._idle_steps: float = 0
        self._backoff = 1
        self._allowance: float = _FIRST_ALLOWANCE

    def is_due(self, unread: int) -> bool:
        """Call this once for each step in which the model is paused. It has skipped `unread` tokens."""
        self._idle_steps += 1
        guess = self._costs.draft[1]
        if self._idle_steps < self._backoff * guess / _PROBING_SHARE:
            return False
        if self._idle_steps < _LONGEST_BACKOFF * guess / _PROBING_SHARE and not self._can_pay:
            return False
        reading = guess / _READ_PER_GUESS if self._reading is None else self._reading
        if unread * reading > max(self._allowance, 0):
            return False
        self._backoff = min(2 * self._backoff, _LONGEST_BACKOFF)
        return True

    def saw_draft(self) -> None:
        self._idle_steps = 0

    def saw_right_guess(self) -> None:
        """The text may have become easier, so the next try comes at once if the allowance covers it."""
        self._backoff = 1
        if self._can_pay and self._allowance > 0:
            self._idle_steps = math.inf

    @property
    def _can_pay(self) -> bool:
        """Whether some draft would save time if all its guesses were right."""
        drafts, counts = self._costs.draft, range(1, len(self._costs.draft))
        steps = self._costs.steps([guesses + 1 for guesses in counts])
        return any(drafts[guesses] + step < guesses + 1 for guesses, step in zip(counts, steps, strict=True))

    def saw_catching_up(self, tokens: int, cost: float) -> None:
        self._allowance -= cost
        self._reading = cost / tokens

    def saw_step(self, undrafted_cost: float, saved_by_the_model: float) -> None:
        """`undrafted_cost` is what the step's tokens would have cost without drafts."""
        self._allowance += _ALLOWANCE_PER_STEP * undrafted_cost + max(saved_by_the_model, 0)

"""Learns how often a drafter is right."""

import math

_FASTEST, _SLOWEST, _AFTER_A_PAUSE = 0.5, 0.05, 0.2  # the weight of one outcome
_FASTEST_USUAL = 0.25  # so that two early misses do not pause a drafter


class Odds:
    """The chance that a guess is right if those before it were: a logistic curve over the evidence for it."""

    def __init__(self, offset: float, slope: float) -> None:
        self._offset, self._slope, self._weight = offset, slope, _FASTEST
        self.usual = 0.75  # the recent share of right guesses

    def chance(self, evidence: float) -> float:
        return 1 / (1 + math.exp(-self._offset - self._slope * evidence))

    def learn(self, evidence: float, was_right: bool) -> None:
        miss = was_right - self.chance(evidence)
        self._offset = min(max(self._offset + self._weight * miss, -8), 8)
        self._slope = min(max(self._slope + self._weight * miss * evidence, 0), 3)
        self.usual += min(self._weight, _FASTEST_USUAL) * (was_right - self.usual)
        self._weight = max(self._weight / (1 + self._weight), _SLOWEST)

    def loosen(self) -> None:
        """After a pause the text may be of another kind, so the next outcomes count for more."""
        self._weight = _AFTER_A_PAUSE

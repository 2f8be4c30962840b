"""Learns what steps and drafts of each size cost, from the times of those that happen anyway."""

import math
from collections.abc import Sequence

import numpy as np

from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS

# Variances of logarithms.
_NOISE = 0.1**2  # of one time
_DRIFT = 0.02**2  # added to the level in each step
_AGEING = 2e-5  # added to the curves in each step, as a share of their first variance
_BELIEVED = 0.3  # the most that the logarithm of one time may exceed its estimate by
_FAR_TOO_HIGH = 1.0  # an estimate whose logarithm exceeds a step's by this much had the wrong level
_FIRST_STEPS = 4  # If one of these shows that, an earlier one had stalled, and the filter starts again.
_THINNING = 4  # In a row of steps of one size, the filter learns from the first so many, and then from one in so many.
_USUAL_GUESS_COST = 0.1  # until a draft has been timed
_DEAR_GUESS_COST = 0.5  # A drafter that is known to cost more starts from its own figure. Others are worth a trial.

# A step's cost has stairs, so each small count of rows has a point. Larger counts lie between points.
_STEP_ROWS = np.array([*range(1, MAX_SPAN_ROWS + 1), 24, 32, 48, 64, 96, 128, 192, 256])
_FAR = 1 << 10  # past the last point, the cost is proportional to the rows, up to this many times as many
_CURVE_ROWS = np.append(_STEP_ROWS, _FAR * _STEP_ROWS[-1])
_LEVEL = 0
_STEPS = slice(1, 1 + len(_STEP_ROWS))
_DRAFTS = slice(_STEPS.stop, _STEPS.stop + MAX_SPAN_ROWS)


def _random_walk(counts: np.ndarray) -> np.ndarray:
    return np.minimum.outer(np.log1p(counts), np.log1p(counts))


class Costs:
    """A Kalman filter on logarithms. Each time is a level, which moves with the depth and the machine's load, plus a
    point on one of two curves. Neighbouring points are tied, so a size that was never tried has an estimate too.

    The unit is a plain step: one row of one sequence.
    """

    def __init__(self, least_guess_cost: float = 0) -> None:
        self._guess_cost = least_guess_cost if least_guess_cost > _DEAR_GUESS_COST else _USUAL_GUESS_COST
        self._restart()

    def _restart(self) -> None:
        extra_rows, guesses = _STEP_ROWS - 1, np.arange(MAX_SPAN_ROWS)
        drafts = np.log(self._guess_cost * np.maximum(guesses, 1))
        self._mean = np.concatenate([[0], np.log1p(0.1 * extra_rows), drafts])
        self._spread = np.zeros((len(self._mean), len(self._mean)))
        steeper, longer = np.log1p(0.15 * extra_rows), np.log1p(guesses)  # a line's slope is the main unknown
        self._spread[_STEPS, _STEPS] = 0.02 * _random_walk(extra_rows) + 0.5 * np.outer(steeper, steeper)
        self._spread[_DRAFTS, _DRAFTS] = 1 + 0.1 * _random_walk(guesses) + np.outer(longer, longer)
        self._growth = _AGEING * self._spread
        self._growth[_LEVEL, _LEVEL] = _DRIFT
        self._spread[_LEVEL, _LEVEL] = 1
        self.seconds: float | None = None  # of a plain step
        self.draft: list[float] = []  # the cost of making so many guesses for one sequence
        self.drafts_seen = self._steps_seen = 0
        self._last_rows = self._repeats = 0
        self._step_curve = np.zeros(len(_CURVE_ROWS))
        self._early_drafts: list[tuple[int, int, float]] = []  # timed before any step was
        self._draft_excess = 0.0  # how far the last draft's time still lies above its estimate
        self._publish()

    def steps(self, rows: Sequence[int]) -> list[float]:
        """The cost of a step of each of these sizes, whoever its rows belong to."""
        costs: list[float] = np.interp(rows, _CURVE_ROWS, self._step_curve).tolist()
        return costs

    def step(self, rows: int) -> float:
        return float(np.interp(rows, _CURVE_ROWS, self._step_curve))

    def saw_step(self, rows: int, seconds: float) -> None:
        """An update costs 0.1 ms, since the step has emptied the processor's caches. So repeated sizes are thinned."""
        self._last_rows, self._repeats = rows, self._repeats + 1 if rows == self._last_rows else 0
        if self._repeats < _THINNING:
            self._learn_step(rows, seconds, 1)
        elif (self._repeats + 1) % _THINNING == 0:
            self._learn_step(rows, seconds, _THINNING)

    def _learn_step(self, rows: int, seconds: float, steps_passed: int) -> None:
        if self.seconds and seconds < self.seconds * self.step(rows) * math.exp(-_FAR_TOO_HIGH):
            if self._steps_seen < _FIRST_STEPS:
                self._restart()
            else:
                self._spread[_LEVEL, _LEVEL] += 1
        self._steps_seen += 1
        nearest = int(abs(_STEP_ROWS - rows).argmin())
        seconds *= self._step_curve[nearest] / self.step(rows)
        point = _STEPS.start + nearest
        if self.seconds is None:
            self._mean[_LEVEL] = math.log(max(seconds, 1e-9)) - self._mean[point]
        self._spread += steps_passed * self._growth
        self._see(point, seconds, _BELIEVED)
        self.seconds = math.exp(self._mean[_LEVEL])
        while self._early_drafts:
            self.saw_draft(*self._early_drafts.pop(0))

    def saw_draft(self, guesses: int, sequences: int, seconds: float) -> None:
        """A drafter's cost is taken to grow with the sequences as the target's does with its rows.

        A drafter can be many times slower than the prior says. If its first two times show that, they are believed.
        """
        if not self.seconds:
            self._early_drafts.append((guesses, sequences, seconds))
            return
        self.drafts_seen += 1
        most_believed = max(_BELIEVED, self._draft_excess) if self.drafts_seen <= 2 else _BELIEVED
        self._draft_excess = self._see(_DRAFTS.start + guesses, seconds / self.step(sequences), most_believed)

    def _see(self, point: int, seconds: float, most_believed: float) -> float:
        """Return the part of the surprise that was not believed."""
        shared = self._spread[_LEVEL] + self._spread[point]
        variance = shared[_LEVEL] + shared[point] + _NOISE
        surprise = math.log(max(seconds, 1e-9)) - self._mean[_LEVEL] - self._mean[point]
        # A stall must not be learned. A true change repeats, and is followed bit by bit.
        believed = min(surprise, most_believed)
        self._mean += shared * (believed / variance)
        if believed == surprise:
            self._spread -= np.outer(shared, shared / variance)
        self._publish()
        return float(surprise - believed)

    def _publish(self) -> None:
        """More rows never cost less."""
        costs = np.exp(self._mean)
        self._step_curve[:-1] = np.maximum.accumulate(costs[_STEPS])
        self._step_curve[-1] = _FAR * self._step_curve[-2]
        self.draft = [0.0, *np.maximum.accumulate(costs[_DRAFTS])[1:].tolist()]

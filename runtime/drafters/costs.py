"""Learns what steps and drafts of each length cost, from the times of those that happen anyway."""

import math

import numpy as np

from runtime.backends.sizes import MAX_SCORED_ROWS as ROWS

_NOISE, _DRIFT, _AGEING = 0.1**2, 0.02**2, 2e-5  # variances of logarithms: of one time, and added in each step
_BELIEVED = 0.3  # the most that one time may exceed its estimate by


class Costs:
    """A Kalman filter on logarithms. Each time is a level, which moves with the depth and the machine's load, plus a
    point on one of two curves. Neighbouring points are tied, so a length that was never tried has an estimate too.

    `step[n]` is the cost of verifying n guesses, and `draft[n]` that of making them, in plain steps.
    """

    def __init__(self) -> None:
        counts = np.arange(ROWS)
        rows = np.log1p(counts)
        self._mean = np.concatenate([[0], np.log1p(0.1 * counts), np.log(0.1 * np.maximum(counts, 1))])
        self._spread = np.zeros((1 + 2 * ROWS,) * 2)
        walk, steeper = np.minimum.outer(rows, rows), np.log1p(0.15 * counts)  # a line's slope is the main unknown
        self._spread[1 : 1 + ROWS, 1 : 1 + ROWS] = 0.02 * walk + 0.5 * np.outer(steeper, steeper)
        self._spread[1 + ROWS :, 1 + ROWS :] = 1 + 0.1 * walk + np.outer(rows, rows)
        self._growth = _AGEING * self._spread
        self._growth[0, 0], self._spread[0, 0] = _DRIFT, 1
        self.seconds: float | None = None  # of a plain step
        self.drafts_seen = 0
        self._early_drafts: list[tuple[int, float]] = []  # timed before any step was
        self._draft_excess = 0.0  # how far the last draft's time still lies above its estimate
        self._publish()

    def saw_step(self, guesses: int, seconds: float) -> None:
        if self.seconds is None:
            self._mean[0] = math.log(max(seconds, 1e-9)) - self._mean[1 + guesses]
        self._spread += self._growth
        self._see(1 + guesses, seconds, _BELIEVED)
        self.seconds = math.exp(self._mean[0])
        while self._early_drafts:
            self.saw_draft(*self._early_drafts.pop(0))

    def saw_draft(self, guesses: int, seconds: float) -> None:
        """A drafter can be many times slower than the prior says. Two such times in a row are believed at once."""
        if not self.seconds:
            self._early_drafts.append((guesses, seconds))
            return
        self.drafts_seen += 1
        self._draft_excess = self._see(1 + ROWS + guesses, seconds, max(_BELIEVED, self._draft_excess))

    def _see(self, point: int, seconds: float, most_believed: float) -> float:
        """Return the part of the surprise that was not believed."""
        shared = self._spread[0] + self._spread[point]
        variance = shared[0] + shared[point] + _NOISE
        surprise = math.log(max(seconds, 1e-9)) - self._mean[0] - self._mean[point]
        # A stall, or a reader that is slow, must not be learned. A true change repeats, and is followed bit by bit.
        believed = min(surprise, most_believed)
        self._mean += shared * (believed / variance)
        if believed == surprise:
            self._spread -= np.outer(shared, shared / variance)
        self._publish()
        return surprise - believed

    def _publish(self) -> None:
        """More rows never cost less."""
        step, draft = np.maximum.accumulate(np.exp(self._mean[1:]).reshape(2, ROWS), 1).tolist()
        self.step, self.draft = step, [0.0, *draft[1:]]

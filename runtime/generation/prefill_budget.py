"""Bounds the prompt rows in a step, so that a long prompt does not stall the requests that are decoding."""

import sys

_SHORTEST_SECONDS = 0.25  # a step with a prompt chunk may always take this long
_DECODING_STEPS = 2  # or as long as this many steps without one
_FEWEST_ROWS = 8
_ALONE_SECONDS = 1.5  # of a step in which nothing decodes, if requests can arrive during it
_FEWEST_ROWS_ALONE = 64  # fewer would read a prompt more slowly


class PrefillBudget:
    """A row's cost grows with its depth, so the size of each chunk follows from the time of the one before it."""

    def __init__(self, expects_arrivals: bool) -> None:
        self._expects_arrivals = expects_arrivals
        self._decoding_seconds = 0.0
        self._rows_per_second = 0.0

    def prompt_rows(self, decoding_rows: int) -> int:
        if not decoding_rows:
            rows = max(int(_ALONE_SECONDS * self._rows_per_second), _FEWEST_ROWS_ALONE)
            return rows if self._expects_arrivals else sys.maxsize
        seconds = max(_SHORTEST_SECONDS, _DECODING_STEPS * self._decoding_seconds)
        return max(int(seconds * self._rows_per_second) - decoding_rows, _FEWEST_ROWS)

    def saw_step(self, rows: int, has_prompt_rows: bool, seconds: float) -> None:
        if has_prompt_rows:
            self._rows_per_second = rows / max(seconds, 1e-6)
        else:
            self._decoding_seconds = seconds

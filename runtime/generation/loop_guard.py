"""Notices a reply that repeats one passage without end."""

import numpy as np

LONGEST_PASSAGE, COPIES, FEWEST_REPEATED = 2048, 4, 256


class LoopGuard:
    def __init__(self) -> None:
        self._earlier = np.full(LONGEST_PASSAGE, -1, np.int32)  # the latest first
        self._matched = np.zeros(LONGEST_PASSAGE, np.int32)  # tokens in a row that equal those so many places before
        self._enough = np.maximum((COPIES - 1) * np.arange(1, LONGEST_PASSAGE + 1, dtype=np.int32), FEWEST_REPEATED)

    def trips(self, token: int) -> bool:
        self._matched = (self._matched + 1) * (self._earlier == token)
        self._earlier[1:], self._earlier[0] = self._earlier[:-1], token
        return bool((self._matched >= self._enough).any())


def last_loop(tokens: list[int]) -> tuple[int, int]:
    """For a reply that has tripped the guard: the length of its passage, and that of all its copies."""
    latest_first = np.array(tokens[::-1])
    for passage in range(1, min(LONGEST_PASSAGE + 1, len(tokens))):
        differs = np.append(latest_first[passage:] != latest_first[:-passage], True)
        if (matched := int(differs.argmax())) >= max((COPIES - 1) * passage, FEWEST_REPEATED):
            return passage, passage + matched
    return 0, 0

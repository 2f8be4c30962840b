"""Closes a thought that has used up its tokens."""

import codecs
from collections import deque
from collections.abc import Callable

from longdraft.runtime.request import ThinkingBudget


class BudgetKeeper:
    """It follows from the generated tokens alone. All the thoughts of a reply share one budget."""

    def __init__(self, budget: ThinkingBudget, thinking: bool, piece: Callable[[int], bytes]) -> None:
        self._budget, self._thinking, self._piece, self._left = budget, thinking, piece, budget.tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._forced: deque[int] = deque()
        self._opening = deque([*budget.before_opening, budget.opening])
        self._recent = deque[int](maxlen=len(self._opening))

    def obeyed(self, pick: int) -> int:
        """Take the model's pick, and return the token that the reply gets."""
        budget, in_a_character = self._budget, self._decoder.getstate()[0]
        if self._thinking and self._left <= 0 and not self._forced and not in_a_character:
            self._forced.extend([*budget.message, budget.closing])
        token = self._forced.popleft() if self._forced else pick
        self._left -= self._thinking
        self._recent.append(token)
        self._thinking = self._recent == self._opening or (self._thinking and token != budget.closing)
        self._decoder.decode(self._piece(token))
        return token

"""Closes a thought that has used up its tokens, and extends one that ends too early."""

import codecs
from collections import deque
from collections.abc import Callable

from longdraft.runtime.request import ThinkingBudget


class BudgetKeeper:
    """It follows from the reply's tokens, and from which were forced. All the thoughts of a reply share one budget."""

    def __init__(self, budget: ThinkingBudget, thinking: bool | None, piece: Callable[[int], bytes]) -> None:
        """`thinking` is as in a `Request`."""
        self.budget = budget
        self.forced: deque[int] = deque()  # the next tokens
        self._is_thinking = bool(thinking)
        self._may_open_by_text = thinking is None
        self._piece = piece
        self._spent = self._sampled = self._extensions = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._opening = deque([*budget.before_opening, budget.opening])
        self._recent = deque[int](maxlen=len(self._opening))
        self._recent_text = ""

    @property
    def must_close(self) -> bool:
        """Whether the open thought has used up its tokens, and is not in the middle of a character."""
        is_used_up = self.budget.tokens is not None and self._spent >= self.budget.tokens
        return self._is_thinking and is_used_up and not self._decoder.getstate()[0]

    def forced_token(self, is_pick_an_end: bool) -> int | None:
        """The token that replaces the model's pick, if there is one. That pick may end the thought or the reply."""
        if not self.forced and self.must_close:
            self.forced.extend([*self.budget.message, self.budget.closing])
        if not self.forced and is_pick_an_end and self._is_too_short():
            self.forced.extend(self.budget.extension)
            self._extensions += 1
        return self.forced.popleft() if self.forced else None

    def observe(self, token: int, is_forced: bool) -> None:
        """Take note of the token that the reply got."""
        was_thinking, text = self._is_thinking, self._decoder.decode(self._piece(token))
        if self.budget.text_tags:
            self._follow_text(text, *self.budget.text_tags)
        else:
            self._recent.append(token)
            self._is_thinking = self._recent == self._opening or (was_thinking and token != self.budget.closing)
        self._spent += was_thinking
        self._sampled += was_thinking and self._is_thinking and not is_forced
        if not self._is_thinking:
            self.forced.clear()

    def _is_too_short(self) -> bool:
        """The extensions are bounded too, since a model might follow each with the closing tag."""
        return self._is_thinking and max(self._sampled, self._extensions) < self.budget.least

    def _follow_text(self, text: str, opening: str, closing: str) -> None:
        """As for the reply's parser, only the reply's first words can open a thought."""
        self._recent_text += text
        if self._may_open_by_text:
            first_words = self._recent_text.lstrip()
            self._is_thinking = first_words.startswith(opening)
            self._may_open_by_text = not self._is_thinking and opening.startswith(first_words)
        if not self._may_open_by_text:
            self._is_thinking = self._is_thinking and closing not in self._recent_text
            self._recent_text = self._recent_text[-len(closing) :]

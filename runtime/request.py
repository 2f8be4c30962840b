"""Everything that decides a run's text, apart from the model. Run files store these fields by name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import eq
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.errors import TooLong
from longdraft.runtime.options import SEEDS
from longdraft.runtime.sampling import Sampling

EMPTY_PROMPT = "The prompt is empty, so the model has nothing to continue."


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    message: tuple[int, ...]  # forced before the closing tag
    opening: int  # the last token of the opening tag
    closing: int
    before_opening: tuple[int, ...] = ()  # that tag's other tokens


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling
    max_tokens: int | None = None
    ends: frozenset[int] = frozenset()
    stops: tuple[str, ...] = ()  # matched by the worker, anywhere in the reply. Only `bench` and old run files use it.
    thinking: bool | None = None  # whether the prompt ends inside a thought; None if the reply may open one
    budget: ThinkingBudget | None = None
    stop_on_loop: bool = False
    schema: dict[str, Any] | None = None  # that the answer is checked against
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each generated one
    grammar: str | None = None  # that the whole reply keeps to, in llguidance's Lark
    scores_prompt: bool = False  # whether the prompt's tokens get log probabilities too
    template_date: str | None = None  # that the chat template printed in the prompt, in ISO 8601
    answer_stops: tuple[str, ...] = ()  # matched only in the answer, by the `ReplyCollector`

    def sample(self, index: int) -> "Request":
        """Each of a prompt's samples has the next seed."""
        return replace(self, sampling=replace(self.sampling, seed=(self.sampling.seed + index) % SEEDS))

    def check(self, context: int, done: int = 0) -> None:
        """`done` tokens of the reply exist already."""
        if not self.prompt:
            raise BadInput(EMPTY_PROMPT)
        if len(self.prompt) >= context:
            raise TooLong(
                f"The prompt has {len(self.prompt):,} tokens, which leaves no room in a context of {context:,}. "
                "Raise -c or shorten the prompt.",
                len(self.prompt),
            )
        if (length := len(self.prompt) + done) > context:
            raise TooLong(f"The run has {length:,} tokens already, more than a context of {context:,}. Raise -c.")


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))

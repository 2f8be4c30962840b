"""Everything that decides a run's text, apart from the model. Run files store these fields by name."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from operator import eq
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.errors import TooLong
from longdraft.runtime.options import SEEDS
from longdraft.runtime.sampling import Sampling

EMPTY_PROMPT = "The prompt is empty, so the model has nothing to continue."
_FEWEST_UNKEPT = 4  # tokens of a context that shifts


@dataclass(frozen=True)
class ThinkingBudget:
    """How long the thoughts of a reply may be, and must be."""

    tokens: int | None  # the most. None has no limit.
    message: tuple[int, ...]  # forced before `closing`
    opening: int  # the last token of the opening tag
    closing: int  # the last token of the closing tag
    before_opening: tuple[int, ...] = ()  # the opening tag's other tokens
    least: int = 0  # --reasoning-min: the fewest tokens that are sampled before the thought may end
    extension: tuple[int, ...] = ()  # forced in place of a closing tag that comes too early
    text_tags: tuple[str, str] | None = None  # both tags, if they are ordinary text and so have no fixed tokens


@dataclass(frozen=True)
class ContextShift:
    """When the text fills `context`, it keeps its first `keep` tokens and the later half of the rest."""

    context: int
    keep: int

    @property
    def dropped(self) -> int:
        """By one shift."""
        return (self.context - self.keep) // 2

    def shifts_of(self, length: int) -> int:
        """How many shifts it takes until so many tokens leave room for one more."""
        return max((length - self.context) // self.dropped + 1, 0)


@dataclass(frozen=True)
class Segment:
    """A stretch of a reply with its own settings. A fork starts one, and so does "answer now"."""

    start: int  # the index of its first token in the reply
    sampling: Sampling
    budget: ThinkingBudget | None = None
    answer_stops: tuple[str, ...] = ()
    stop_on_loop: bool = False
    shift: ContextShift | None = None
    inserted: tuple[int, ...] = ()  # its first tokens, which are not sampled
    answer_now: ThinkingBudget | None = None  # a budget of 0, which replaces `budget`

    def continued_at(self, start: int) -> "Segment":
        """One with the same settings. If it replaces this one whole, it does not repeat its "answer now"."""
        return replace(self, start=start, inserted=(), answer_now=self.answer_now if start > self.start else None)


@dataclass(frozen=True)
class Request:
    """Its sampling and its stop rules are those of the reply's first segment."""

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
    shift: ContextShift | None = None
    later_segments: tuple[Segment, ...] = ()  # in the order of their starts
    min_tokens: int = 0  # of the reply, before an end token or a stop string can end it

    @property
    def segments(self) -> tuple[Segment, ...]:
        first = Segment(0, self.sampling, self.budget, self.answer_stops, self.stop_on_loop, self.shift)
        return first, *self.later_segments

    @property
    def seed(self) -> int:
        """Of the last segment."""
        return self.segments[-1].sampling.seed

    def segment_at(self, index: int) -> Segment:
        return next(segment for segment in reversed(self.segments) if segment.start <= index)

    def with_segment(self, segment: Segment) -> "Request":
        """It replaces all that came from its start on."""
        return replace(self, later_segments=(*(x for x in self.later_segments if x.start < segment.start), segment))

    def last_stops(self) -> tuple[int, tuple[str, ...]]:
        """The index from which the last segment's stop strings hold, and those strings."""
        stops, alike = next(groupby(reversed(self.segments), lambda segment: segment.answer_stops))
        return max(min(segment.start for segment in alike), self.min_tokens), stops

    def sample(self, index: int) -> "Request":
        """Each of a prompt's samples has the next seed."""
        return replace(self, sampling=replace(self.sampling, seed=(self.sampling.seed + index) % SEEDS))

    def shifting_at(self, context: int) -> "Request":
        """For a new request that was built before the memory plan had fixed the context."""
        request = replace(self, shift=self.shift and replace(self.shift, context=context))
        request.check(context)
        return request

    def context_needed(self, done: int) -> int:
        """The most tokens that the model sees at once, in a reply of so many. A context that shifts counts whole."""
        segments = self.segments
        length = most = len(self.prompt)
        for segment, end in zip(segments, [*(each.start for each in self.later_segments), done], strict=True):
            length += max(min(end, done) - segment.start, 0)
            if shift := segment.shift:
                length -= shift.shifts_of(length) * shift.dropped
            most = max(most, shift.context if shift else length)
        return most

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
        for shift in filter(None, (segment.shift for segment in self.segments)):
            if shift.context > context:
                raise TooLong(f"The run shifts a context of {shift.context:,} tokens, not of {context:,}. Raise -c.")
            if not 0 <= shift.keep <= shift.context - _FEWEST_UNKEPT:
                raise BadInput(
                    f"Keeping {shift.keep:,} tokens leaves too little of a context of {shift.context:,} to shift. "
                    "Lower --keep, or raise -c."
                )
        if (length := self.context_needed(done)) > context:
            raise TooLong(f"The run has {length:,} tokens already, more than a context of {context:,}. Raise -c.")


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))

"""What a user can ask of one reply, as typed values. `requests/fields.py` sets them."""

import os
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, Literal

from longdraft.gguf_loader.errors import BadInput

SEEDS = 2**32 - 1  # a seed is below this. As in llama.cpp, this value and -1 ask for a random one.
MAX_LOGPROBS = 100

# How the user spells a setting, for messages. It is given the name of a field of `GenerateOptions` or of `Sampling`.
Spell = Callable[[str], str]


@dataclass(frozen=True)
class GenerateOptions:
    seed: int = -1  # -1 until `seeded` picks one
    samples: int = 1
    sampling: Mapping[str, float] = field(default_factory=dict)  # by the fields of `Sampling`; the file has the rest
    logit_bias: tuple[tuple[int, float], ...] = ()
    dry_breakers: tuple[str, ...] | None = None  # None keeps the usual ones
    max_tokens: int | None = None
    min_tokens: int = 0
    stops: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    stop_on_loop: bool = False
    schema: Any = None
    grammar: str | None = None  # in GBNF
    tool_choice: Literal["auto", "none", "required"] | None = None  # None is auto, but a schema then rules out calls
    tool_name: str | None = None  # the one tool that a required call may name
    parallel_calls: bool = True
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each generated one
    raw: bool = False  # whether the prompt is continued as it is, with no chat template
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    date: datetime | None = None  # that a chat template prints. None is the present time.
    keeps_thoughts: bool = True  # whether the template is asked to keep the thoughts of earlier turns
    enable_thinking: bool | None = None
    reasoning_effort: str | None = None
    reasoning_format: str = "auto"
    reasoning_budget: int | None = None
    budget_message: str = ""
    reasoning_min: int = 0
    reasoning_extend: str = "Wait"
    context_shift: bool = False
    keep: int = 0  # tokens at the start that a context shift keeps. -1 is the whole prompt.
    vote: str | None = None  # a regular expression that finds each sample's answer

    def seeded(self) -> "GenerateOptions":
        return self if self.seed >= 0 else replace(self, seed=secrets.randbelow(SEEDS))


def dry_breakers_of(texts: Iterable[str]) -> tuple[str, ...]:
    """As in llama.cpp, the text "none" clears the breakers before it."""
    breakers: tuple[str, ...] = ()
    for text in texts:
        breakers = () if text == "none" else (*breakers, text)
    return breakers


def limit_of(number: int) -> int | None:
    """llama.cpp writes "no limit" as a negative number."""
    return number if number >= 0 else None


def date_of(text: str, origin: str) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise BadInput(f"{origin} must be a date such as 2026-12-31 or 2026-12-31T14:30, not {text!r:.40}.") from None


def fixed_date() -> datetime | None:
    """The date that SOURCE_DATE_EPOCH gives, if it is set."""
    if not (seconds := os.environ.get("SOURCE_DATE_EPOCH")):
        return None
    try:
        return datetime.fromtimestamp(int(seconds), UTC).replace(tzinfo=None)
    except (ValueError, OverflowError, OSError):
        raise BadInput(f"SOURCE_DATE_EPOCH must be a number of seconds since 1970, not {seconds!r:.40}.") from None

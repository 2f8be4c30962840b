"""What `LLM` returns."""

from dataclasses import dataclass, field
from typing import Any

from longdraft.runtime.generation.events import StopReason


@dataclass(frozen=True)
class Reply:
    """A whole reply, with the fields of `longdraft run --json`. A field that the JSON would lack is None."""

    text: str
    reasoning: str
    raw_text: str = field(repr=False)
    tool_calls: list[dict[str, Any]]
    tool_call_errors: list[dict[str, Any]]
    tokens: list[int] = field(repr=False)
    prompt_tokens: list[int] = field(repr=False)
    seed: int
    stop_reason: StopReason | None
    provenance: dict[str, Any] = field(repr=False)
    stats: dict[str, Any] | None = field(default=None, repr=False)
    template_date: str | None = None
    valid: bool | None = None
    logprobs: list[dict[str, Any]] | None = field(default=None, repr=False)
    forced: list[int] | None = field(default=None, repr=False)
    error: str | None = None
    vote: dict[str, Any] | None = None
    samples: list["Reply"] | None = field(default=None, repr=False)  # with `n`. The other fields are the first one's.


@dataclass(frozen=True)
class Chunk:
    """The next part of a streamed reply. One of its fields is set."""

    text: str = ""  # of the answer
    reasoning: str = ""
    tool_call: dict[str, Any] | None = None  # a whole call, with its `name` and `arguments`
    reply: Reply | None = None  # in the last chunk

"""What a worker is asked to load, and what to generate. Both cross a process boundary, and neither needs torch."""

from dataclasses import dataclass
from pathlib import Path

from runtime.drafters.settings import DraftSettings
from runtime.execution.plan import Plan
from runtime.generation.events import StopReason
from runtime.generation.serving import Serving
from runtime.request import Request


@dataclass(frozen=True)
class Setup:
    plan: Plan
    threads: int | None = None
    serving: Serving | None = None


@dataclass(frozen=True)
class PromptCache:
    path: Path
    writes: bool = True
    keeps_reply: bool = False


@dataclass(frozen=True)
class Job:
    request: Request
    drafting: DraftSettings = DraftSettings()
    done: tuple[int, ...] = ()  # the reply so far
    is_fresh: bool = False  # whether to forget the earlier jobs, so that the whole prompt is read. None may be open.
    prompt_cache: PromptCache | None = None
    state: Path | None = None  # written now and then, and when the run ends for one of the next reasons
    resumable: tuple[StopReason, ...] = ("interrupt", "length", "context")

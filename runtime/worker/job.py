"""What a worker is asked to load, and what to generate. Both cross a process boundary, and neither needs torch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.generation.events import StopReason, Token
from longdraft.runtime.generation.serving import Serving
from longdraft.runtime.planning.plan import Plan
from longdraft.runtime.request import Request

if TYPE_CHECKING:
    from longdraft.runtime.ranks.leader import Leader

_SILENT_SECONDS = 300
_SLOWEST_PREFILL = 2e10  # bytes of weights times tokens, in a second. Two AVX-512 cores reach six times this.


@dataclass(frozen=True)
class DiskCache:
    """The settings of the prefix cache on disk."""

    limit: int  # bytes
    keeps_replies: bool  # and not only prompts


@dataclass(frozen=True)
class Setup:
    plan: Plan
    threads: int | None = None
    serving: Serving | None = None
    ranks: Leader | None = None  # if the model is split over hosts. The worker is then in the command's own process.
    disk_cache: DiskCache | None = None

    @property
    def longest_step_seconds(self) -> float:
        """A step that takes longer counts as hung. So does a load that shows no progress for so long."""
        weights = sum(use.target.weights + use.target.mapped for use in self.plan.uses)
        return _SILENT_SECONDS + weights * self.plan.target.settings.width / _SLOWEST_PREFILL


@dataclass(frozen=True)
class PromptCache:
    path: Path
    writes: bool = True
    keeps_reply: bool = False


@dataclass(frozen=True)
class Job:
    request: Request
    drafting: DraftSettings = DraftSettings()
    done: tuple[Token, ...] = ()  # the reply so far
    has_stopped: bool = False  # whether `done` ends at a stop string of the answer, so that no step is needed
    is_fresh: bool = False  # whether to forget the earlier jobs, so that the whole prompt is read. None may be open.
    prompt_cache: PromptCache | None = None
    state: Path | None = None  # written now and then, and when the run ends for one of the next reasons
    cache_salt: str = ""  # only jobs with the same salt share cached prefixes
    uses_disk_cache: bool = True  # if the setup has one
    resumable: tuple[StopReason, ...] = ("interrupt", "length", "context")
    expected: tuple[int, ...] = ()  # a recorded reply that is being verified. It replaces the n-gram drafts.

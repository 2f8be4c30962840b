"""The flags on what outlasts a process: run files, prompt caches and recovery."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from longdraft.cli.flags.fields import flag
from longdraft.cli.terminal.messages import note
from longdraft.runtime.worker.job import PromptCache

RUN_SNAPSHOTS, TURN_SNAPSHOTS = 3, 4  # for a run that keeps its state on disk, and for a chat or a batch


@dataclass(frozen=True)
class SaveFlags:
    save: Annotated[
        Path | None, flag("--save", "Record the run in this file, for `longdraft resume`.", value="RUN")
    ] = None


@dataclass(frozen=True)
class CacheFlags:
    prompt_cache: Annotated[
        Path | None, flag("--prompt-cache", "Keep the prompt's KV cache in this file, for later runs.", value="FILE")
    ] = None
    cache_all: Annotated[bool, flag("--prompt-cache-all", "Keep the reply in the prompt cache too.")] = False
    cache_is_read_only: Annotated[bool, flag("--prompt-cache-ro", "Read the prompt cache, and never write it.")] = False

    def resolved(self) -> PromptCache | None:
        if not self.prompt_cache and (self.cache_all or self.cache_is_read_only):
            note(f"--prompt-cache-{'all' if self.cache_all else 'ro'} has no effect without --prompt-cache")
        path = self.prompt_cache
        return PromptCache(path, not self.cache_is_read_only, self.cache_all) if path else None


@dataclass(frozen=True)
class RecoveryFlags:
    no_recover: Annotated[bool, flag("--no-recover", "Use one process, and end at its first failure.")] = False

    @property
    def recovers(self) -> bool:
        return not self.no_recover

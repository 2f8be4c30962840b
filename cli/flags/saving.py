"""The flags on what outlasts a process: run files, prompt caches and recovery."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from longdraft.cli.flags.fields import flag, spellings
from longdraft.cli.flags.load import EngineFlags, rope_options
from longdraft.cli.terminal.messages import note
from longdraft.gguf_loader.cache import cache_folder
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.storage.run_header import Header
from longdraft.runtime.worker.job import PromptCache

_PATHS = "-m", "-md"
_ONE_SETTING = {"rope_scale", "rope_freq_scale"}, {"lora", "lora_scaled"}  # Typing one of a pair replaces both.


@dataclass(frozen=True)
class SaveFlags:
    save: Annotated[
        Path | None, flag("--save", "Record the run in this file, for `longdraft resume`.", value="RUN")
    ] = None
    no_history: Annotated[
        bool, flag("--no-history", "Keep no interrupted run for `resume --last`, and use no disk cache.")
    ] = False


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


def merged_flags(header: Header, given: EngineFlags, typed: frozenset[str]) -> EngineFlags:
    """The recorded flags, with those that were typed in their place."""
    recorded = {flag: Path(value) if flag in _PATHS else value for flag, value in header.flags.items()}
    if typed & {"draft_model", "draft_repo"}:
        recorded.pop("--spec-type", None)
    elif "-md" in recorded and not recorded["-md"].exists():
        note(f"{recorded.pop('-md')} is gone, so the run goes on without it; -md names a drafter")
        recorded.pop("--spec-type", None)

    def merged(group: Any, typed: frozenset[str]) -> Any:
        kept = (field for field in dataclasses.fields(group) if field.name not in typed)
        return dataclasses.replace(
            group, **{each.name: recorded.get(spellings(each)[0], each.default) for each in kept}
        )

    model = None if typed & {"model", "hf_repo"} else recorded.get("-m")
    if model and not model.exists() and not model.is_relative_to(cache_folder()):  # A conversion can be made again.
        raise BadInput(f"The run's model, {model}, is not on this machine. Name a copy of it with -m or -hf.")
    for setting in _ONE_SETTING:
        if typed & setting:
            typed |= setting
    flags = EngineFlags(*(merged(group, typed) for group in given))
    if rope_options(flags.source) != rope_options(merged(given.source, frozenset())):
        raise BadInput("The run was made with other RoPE flags. These would change its text, so leave them out.")
    return flags

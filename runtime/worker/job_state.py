"""A request that also reads and writes a job's files: its prompt cache, and the state of a saved run."""

import time
from pathlib import Path

from longdraft.runtime.generation.events import Event, Note
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.recorded_drafts import RecordedDrafts
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.storage.state_file import StateFiles, Unusable
from longdraft.runtime.worker.job import Job

STATE_SECONDS = 60  # between writes of a run's state, at least
_WRITING_SHARE = 0.02  # of a run's time, at most


class JobState(RequestState):
    def __init__(self, generation: Generation, job: Job, files: StateFiles) -> None:
        super().__init__(generation, job.drafting, RecordedDrafts(generation, job.expected) if job.expected else None)
        self.cache_salt = job.cache_salt
        self._job = job
        self._files = files
        self._cache_to_write: Path | None = None  # it is written once the prompt has been read
        self._state_due = 0.0

    def before_admission(self) -> list[Event]:
        cache, tokens = self._job.prompt_cache, self.generation.tokens
        notes: list[Event] = []
        stored = 0  # how many of the tokens the last usable file holds
        for path in (self._job.state, cache.path if cache else None):
            if path and path.exists():
                try:
                    stored = self._files.read(path, tokens)
                except (Unusable, OSError) as error:
                    notes.append(Note(f"{path} is ignored: {error}"))
        self.snapshot_stops.add(stored)
        if cache and cache.writes and min(stored, self._files.reusable(tokens) + 1) < len(self._job.request.prompt):
            self._cache_to_write = cache.path
            if not self.generation.replayed:  # a prompt cache is filled even if no token is wanted
                self.needs_prefill = True
        self._state_due = time.monotonic() + STATE_SECONDS
        return notes

    def before_decoding(self) -> list[Event]:
        if not self._cache_to_write and not (self._job.state and time.monotonic() > self._state_due):
            return []
        start = time.monotonic()
        notes = self._save(self._cache_to_write or self._job.state)
        self._cache_to_write = None
        self._state_due = start + max(STATE_SECONDS, self._files.writers * (time.monotonic() - start) / _WRITING_SHARE)
        return notes

    def before_closing(self) -> list[Event]:
        cache = self._job.prompt_cache
        notes = self._save(cache.path if cache and cache.writes and cache.keeps_reply else self._cache_to_write)
        if self.generation.reason in self._job.resumable:
            notes += self._save(self._job.state)
        return notes

    def _save(self, path: Path | None) -> list[Event]:
        if path and self.sequence.tokens:
            try:
                self._files.write(path, self.sequence)
            except (Unusable, OSError) as error:
                return [Note(f"{path} was not written: {error}")]
        return []

"""A slot that also reads and writes a job's files: its prompt cache, and the state of a saved run."""

import time
from collections.abc import Callable
from pathlib import Path

from runtime.drafters.drafter import Drafter
from runtime.drafters.tuner import Tuner
from runtime.execution.sequence import Sequence
from runtime.generation.events import Event, Note
from runtime.generation.generation import Generation
from runtime.generation.slot import Slot
from runtime.runs.job import Job
from runtime.runs.state_file import StateFiles, Unusable

STATE_SECONDS = 60  # between writes of a run's state, at least
_WRITING_SHARE = 0.02  # of a run's time, at most


class JobSlot(Slot):
    """A file is written at the start of a step, so the tokens of the step before have been sent by then."""

    def __init__(
        self, sequence: Sequence, generation: Generation, drafter: Drafter, job: Job, files: StateFiles
    ) -> None:
        self._job = job
        self._files = files
        self._notes: list[Note] = []
        cache = job.prompt_cache
        cached = self._restore(generation.tokens)
        holds_the_prompt = min(cached, sequence.length + 1) >= len(job.request.prompt)
        self._stale_cache = cache.path if cache and cache.writes and not holds_the_prompt else None
        self._state_due = time.monotonic() + STATE_SECONDS
        super().__init__(sequence, generation, drafter, job.branch or cached, always_prefills=bool(self._stale_cache))

    def prefill(self, is_cancelled: Callable[[], bool]) -> list[Event]:
        return [*self._take_notes(), *super().prefill(is_cancelled)]

    def decode(self) -> list[Event]:
        start = time.monotonic()
        if self._stale_cache or (self._job.state and start > self._state_due):
            self.let_the_drafter_follow()
            self._save(self._stale_cache or self._job.state)
            self._stale_cache = None
            self._state_due = start + max(STATE_SECONDS, (time.monotonic() - start) / _WRITING_SHARE)
        return [*self._take_notes(), *super().decode()]

    def finish(self) -> list[Event]:
        *tokens, finished = super().finish()
        cache = self._job.prompt_cache
        if self.has_begun:
            self._save(cache.path if cache and cache.writes and cache.keeps_reply else self._stale_cache)
        if self.has_begun and self.generation.reason in self._job.resumable:
            self._save(self._job.state)
        if isinstance(self.drafter, Tuner):
            self._notes += map(Note, self.drafter.remarks())
        return [*tokens, *self._take_notes(), finished]

    def _restore(self, tokens: list[int]) -> int:
        """Return how many of the tokens the last usable file holds."""
        cache, cached = self._job.prompt_cache, 0
        for path in (self._job.state, cache.path if cache else None):
            if path and path.exists():
                try:
                    cached = self._files.read(path, tokens)
                except (Unusable, OSError) as error:
                    self._notes.append(Note(f"{path} is ignored: {error}"))
        return cached

    def _save(self, path: Path | None) -> None:
        if path and self.sequence.tokens:
            try:
                self._files.write(path)
            except (Unusable, OSError) as error:
                self._notes.append(Note(f"{path} was not written: {error}"))

    def _take_notes(self) -> list[Note]:
        notes, self._notes = self._notes, []
        return notes

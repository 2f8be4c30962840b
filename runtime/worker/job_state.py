"""A request that also reads and writes a job's files: its prompt cache, a saved run's state and the disk cache."""

import time
from pathlib import Path

from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS, PAGE
from longdraft.runtime.generation.events import Event, Note
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.recorded_drafts import RecordedDrafts
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.kv_cache.prefix_cache import DiskPrefix, PrefixCache
from longdraft.runtime.kv_cache.snapshots import Snapshot
from longdraft.runtime.storage.state_file import StateFiles, Unusable
from longdraft.runtime.worker.job import Job

STATE_SECONDS = 60  # between writes of a run's state, at least
_WRITING_SHARE = 0.02  # of a run's time, at most
_QUESTION_LENGTHS = 64, 512  # Snapshots are taken so many tokens before a prompt's end.
_FEWEST_BEFORE_A_STOP = 2 * PAGE  # new tokens, for a snapshot that is taken only for the disk


class JobState(RequestState):
    def __init__(self, generation: Generation, job: Job, files: StateFiles, disk: PrefixCache | None = None) -> None:
        super().__init__(generation, job.drafting, RecordedDrafts(generation, job.expected) if job.expected else None)
        self.cache_salt = job.cache_salt
        self._job = job
        self._files = files
        self._cache_to_write: Path | None = None  # it is written once the prompt has been read
        self._state_due = 0.0
        self._on_disk = DiskPrefix(disk, job.cache_salt) if disk and job.uses_disk_cache else None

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
        self._load_from_disk()
        if cache and cache.writes and min(stored, self._files.reusable(tokens) + 1) < len(self._job.request.prompt):
            self._cache_to_write = cache.path
            if not self.generation.replayed:  # a prompt cache is filled even if no token is wanted
                self.needs_prefill = True
        self._state_due = time.monotonic() + STATE_SECONDS
        return notes

    def after_chunk(self, rows: int, seconds: float, snapshot: Snapshot | None) -> None:
        if not self._on_disk:
            return
        self._on_disk.cache.saw_prefill(rows, seconds)
        sequence = self.sequence
        if self.was_restarted or not self._on_disk.is_worth_saving(sequence.published):
            return
        if snapshot or not self.needs_prefill:
            self._on_disk.save(sequence, snapshot)
        else:
            self._on_disk.save_pages(sequence, sequence.published // PAGE * PAGE)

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
        self._save_reply_to_disk()
        if self.generation.reason in self._job.resumable:
            notes += self._save(self._job.state)
        return notes

    def _load_from_disk(self) -> None:
        """A later prompt often keeps a document and changes the question. So snapshots are taken before the end too."""
        if not self._on_disk:
            return
        self._on_disk.load(self.reusable_tokens)
        if self._on_disk.cache.pool.is_recurrent:
            hit, end = self._on_disk.cache.pool.find(self.reusable_tokens, self.cache_salt), len(self.generation.tokens)
            stops = self._on_disk.diverges_at, *(end - length for length in _QUESTION_LENGTHS)
            self.snapshot_stops.update(stop for stop in stops if stop >= hit.length + _FEWEST_BEFORE_A_STOP)

    def _save_reply_to_disk(self) -> None:
        if not (self._on_disk and self._on_disk.cache.keeps_replies) or self.generation.dropped:
            return
        pool, sequence = self._on_disk.cache.pool, self.sequence
        has_reply = sequence.length > len(self._job.request.prompt) + MAX_SPAN_ROWS
        if has_reply and self._on_disk.is_worth_saving(sequence.length):
            snapshot = pool.snapshot(sequence)
            self._on_disk.save(sequence, snapshot)
            if snapshot:  # The slot still holds this state, so the place is left for a prompt's snapshot.
                pool.snapshots.drop(snapshot)

    def _save(self, path: Path | None) -> list[Event]:
        if path and self.sequence.tokens:
            try:
                self._files.write(path, self.sequence)
            except (Unusable, OSError) as error:
                return [Note(f"{path} was not written: {error}")]
        return []

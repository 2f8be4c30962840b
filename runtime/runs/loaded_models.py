"""The loaded models, and the one history that they keep between jobs. This is what a worker holds."""

import time
from collections.abc import Iterator
from pathlib import Path

from gguf_loader.tokenizer import Tokenizer
from runtime.drafters.supply import DrafterSupply
from runtime.drafters.tuner import Tuner
from runtime.errors import LastingFailure, RunFailure
from runtime.execution.engine import Engine
from runtime.execution.open_backends import open_backends
from runtime.execution.plan import Plan
from runtime.execution.program import Watch
from runtime.execution.sequence import Sequence
from runtime.execution.snapshots import Snapshots
from runtime.generation.events import Event, Finished, Note, Opened, Token
from runtime.generation.loop import Generation
from runtime.runs.job import Job, Setup
from runtime.runs.state_file import StateFiles, Unusable

STATE_SECONDS = 60  # between writes of a run's state, at least
_WRITING_SHARE = 0.02  # of a run's time, at most


def _check_files(plan: Plan) -> None:
    if change := plan.target.model.file.change_since_opened():
        raise LastingFailure(f"{change} Put the model back, or name its new place with -m.")
    if plan.drafter and (change := plan.drafter.model.file.change_since_opened()):
        raise RunFailure(change)  # the run can recover without its drafter


class LoadedModels:
    def __init__(self) -> None:
        self._generation: Generation | None = None

    def load(self, setup: Setup, watch: Watch | None = None) -> Iterator[Opened]:
        plan, backends = setup.plan, open_backends(setup.plan, setup.threads)
        yield Opened({device.name: backend.description for device, backend in backends.items()})
        _check_files(plan)
        try:
            self.engine = engine = Engine(plan.target, backends, watch)
            self._drafters = DrafterSupply(plan, backends, engine)
        finally:
            _check_files(plan)  # a file that changed during the load is also the true cause of any error in it
        self._tokenizer = Tokenizer(plan.target.model.file)
        loaders = [*(stage.loader for stage in engine.stages), *self._drafters.loaders]
        self._sequence = Sequence(engine, Snapshots(loaders))
        self._files = StateFiles(plan, self._sequence, loaders)

    def interrupt(self) -> None:
        if self._generation:
            self._generation.interrupt()

    def generate(self, job: Job) -> Iterator[Event]:
        self._generation = generation = self._begin(job)
        cache, cached = job.prompt_cache, 0
        for path in (job.state, cache and cache.path):
            if path and path.exists():
                try:
                    cached = self._files.read(path, generation.tokens)
                except (Unusable, OSError) as error:
                    yield Note(f"{path} is ignored: {error}")
        is_covered = min(cached, self._sequence.length + 1) >= len(job.request.prompt)
        unsaved = cache.path if cache and cache.writes and not is_covered else None
        due = time.monotonic() + STATE_SECONDS
        for event in generation.events(job.branch or cached, always_reads=bool(unsaved)):
            if isinstance(event, Finished):
                generation.let_the_drafter_follow()
                whole = cache.path if cache and cache.writes and cache.keeps_reply else unsaved
                yield from self._save(whole, job.state if event.reason in job.resumable else None)
                self._generation = None
                if isinstance(self._drafter, Tuner):
                    yield from map(Note, self._drafter.remarks())
            yield event
            if isinstance(event, Token) and (unsaved or (job.state and time.monotonic() > due)):
                generation.let_the_drafter_follow()
                start = time.monotonic()
                yield from self._save(unsaved or job.state)
                unsaved, due = None, start + max(STATE_SECONDS, (time.monotonic() - start) / _WRITING_SHARE)

    def _save(self, *paths: Path | None) -> Iterator[Note]:
        for path in filter(None, paths if self._sequence.tokens else ()):
            try:
                self._files.write(path)
            except (Unusable, OSError) as error:
                yield Note(f"{path} was not written: {error}")

    def _begin(self, job: Job) -> Generation:
        request, constraint = job.request, None
        if job.is_fresh:
            self._sequence.rewind(0)
            self._drafters.forget()
        if request.schema is not None:
            from runtime.generation.constraint import Constraint  # llguidance is needed only here

            constraint = Constraint(request.schema, self._tokenizer, self.engine.vocabulary, request.thinking)
        self._drafter = self._drafters.drafter(job.drafting, request, len(job.done))
        return Generation(self._sequence, request, self._tokenizer.piece, self._drafter, constraint, job.done)

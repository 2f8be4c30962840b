"""The loaded models, and the one history that they keep between jobs. This is what a worker holds."""

from collections.abc import Iterator

from gguf_loader.tokenizer import Tokenizer
from runtime.drafters.supply import DrafterSupply
from runtime.errors import LastingFailure, RunFailure
from runtime.execution.engine import Engine
from runtime.execution.open_backends import open_backends
from runtime.execution.plan import Plan
from runtime.execution.program import Watch
from runtime.execution.sequence import Sequence
from runtime.execution.snapshots import Snapshots
from runtime.generation.events import Event, Opened
from runtime.generation.generation import Generation
from runtime.generation.scheduler import run_alone
from runtime.generation.slot import Slot
from runtime.runs.job import Job, Setup
from runtime.runs.job_slot import JobSlot
from runtime.runs.state_file import StateFiles


def _check_files(plan: Plan) -> None:
    if change := plan.target.model.file.change_since_opened():
        raise LastingFailure(f"{change} Put the model back, or name its new place with -m.")
    if plan.drafter and (change := plan.drafter.model.file.change_since_opened()):
        raise RunFailure(change)  # the run can recover without its drafter


class LoadedModels:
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

    def open_slot(self, job: Job) -> Slot:
        request, constraint = job.request, None
        if job.is_fresh:
            self._sequence.clear()
            self._drafters.forget()
        if request.schema is not None:
            from runtime.generation.constraint import Constraint  # llguidance is needed only here

            constraint = Constraint(request.schema, self._tokenizer, self.engine.vocabulary, request.thinking)
        generation = Generation(request, self.engine.context, self._tokenizer.piece, constraint, job.done)
        drafter = self._drafters.drafter(job.drafting, request, len(job.done))
        return JobSlot(self._sequence, generation, drafter, job, self._files)

    def generate(self, job: Job) -> Iterator[Event]:
        """For a caller in the same process."""
        return run_alone(self.open_slot(job))

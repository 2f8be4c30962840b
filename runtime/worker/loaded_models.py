"""The loaded models, with their pool and their scheduler. This is what a worker holds."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from llguidance import LLTokenizer

from longdraft.gguf_loader.identity import changed_note, read_stamp
from longdraft.gguf_loader.progress import note
from longdraft.gguf_loader.reply_formats import THINK
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.chat.reply_grammar import ReplyGrammar
from longdraft.runtime.drafters.drafter import DraftModel
from longdraft.runtime.drafters.head import HeadDrafter
from longdraft.runtime.drafters.small_model import SmallModelDrafter
from longdraft.runtime.engine.head_runner import HeadRunner
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.engine.open_backends import open_backends
from longdraft.runtime.engine.program import Watch
from longdraft.runtime.errors import LastingFailure, RunFailure
from longdraft.runtime.generation.constraint import Constraint, grammar_tokenizer
from longdraft.runtime.generation.events import Event, Opened
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.overlapping import OverlappingScheduler
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler, run_alone
from longdraft.runtime.kv_cache.prefix_cache import PrefixCache
from longdraft.runtime.models.heads.draft_head import DraftHead
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import Plan
from longdraft.runtime.planning.traffic import least_guess_cost
from longdraft.runtime.request import Request
from longdraft.runtime.storage.state_file import StateFiles
from longdraft.runtime.worker.job import Job, Setup
from longdraft.runtime.worker.job_state import JobState


def _check_files(plan: Plan) -> None:
    if change := plan.target.model.file.change_since_opened():
        raise LastingFailure(f"{change} Put the model back, or name its new place with -m.")
    if plan.drafter and (change := plan.drafter.model.file.change_since_opened()):
        raise RunFailure(change)  # the run can recover without its drafter


def _stamps(setup: Setup) -> list[str]:
    """Of the files that the stored state depends on, as they are now."""
    target, drafter = setup.plan.target.model, setup.plan.drafter and setup.plan.drafter.model
    stamps = [read_stamp(target.file.path, target.file.tensors)]
    if stamps[0] != target.file.stamp:
        note(changed_note(target.file.path))
    if isinstance(drafter, DraftHead):
        stamps.append(read_stamp(drafter.file.path, drafter.file.tensors))
    return stamps + (setup.ranks.stamps if setup.ranks else [])


def _load_target(setup: Setup, backends: Mapping[Device, Backend], watch: Watch | None) -> ModelRunner:
    if not setup.ranks:
        return ModelRunner(setup.plan.target, backends, watch)
    from longdraft.runtime.ranks.ring_runner import RingRunner  # it imports torch

    return RingRunner(setup.plan.target, backends, setup.ranks, setup.longest_step_seconds)


def _load_draft_model(plan: Plan, backends: Mapping[Device, Backend], target: ModelRunner) -> DraftModel | None:
    if not plan.drafter:
        return None
    if isinstance(plan.drafter.model, DraftHead):
        return HeadDrafter(HeadRunner(plan.drafter, backends), target)
    guess_cost = least_guess_cost(plan.drafter, plan.target)
    return SmallModelDrafter(ModelRunner(plan.drafter, backends), target.vocabulary, guess_cost)


class LoadedModels:
    def __init__(self, is_cancel_on_its_way: Callable[[int], bool] = lambda _: False) -> None:
        self._is_cancel_on_its_way = is_cancel_on_its_way

    def load(self, setup: Setup, watch: Watch | None = None) -> Iterator[Opened]:
        plan = setup.plan
        backends = open_backends(Plan(plan.target.on_rank(0), plan.drafter), setup.threads)
        _check_files(plan)
        yield Opened({device.name: backend.description for device, backend in backends.items()})
        stamps = _stamps(setup)
        try:
            self.runner = _load_target(setup, backends, watch)
            model = _load_draft_model(plan, backends, self.runner)
        finally:
            _check_files(plan)  # a file that changed during the load is also the true cause of any error in it
        scheduler_class = OverlappingScheduler if setup.ranks else Scheduler
        self.scheduler = scheduler_class(self.runner, model, self._is_cancel_on_its_way, setup.serving)
        self._tokenizer = Tokenizer(plan.target.model.file)
        self._files = StateFiles(plan, self.scheduler.pool, stamps)
        self._disk, pool = None, self.scheduler.pool
        if setup.disk_cache and (pool.snapshots.count or not pool.is_recurrent):
            self._disk = PrefixCache(pool, self._files.key, setup.disk_cache.limit, setup.disk_cache.keeps_replies)

    def request_for(self, job: Job) -> RequestState:
        request = job.request
        if job.is_fresh:
            self.scheduler.forget()
        grammar = self._grammar_of(request)
        constraint = Constraint(grammar, self._grammar_tokenizer) if grammar else None
        generation = Generation(request, self.runner.context, self._tokenizer.piece, constraint, job.done)
        if job.has_stopped:
            generation.cancel("stop")
        return JobState(generation, job, self._files, self._disk)

    def generate(self, job: Job) -> Iterator[Event]:
        """For a caller in the same process."""
        return run_alone(self.scheduler, self.request_for(job))

    @cached_property
    def _grammar_tokenizer(self) -> LLTokenizer:
        return grammar_tokenizer(self._tokenizer, self.runner.vocabulary)

    def _grammar_of(self, request: Request) -> str | None:
        """Some run files hold only a schema. Its objects are open, and it knows one kind of thought."""
        if request.grammar or request.schema is None:
            return request.grammar
        thought = THINK if THINK.opening in self._tokenizer.vocabulary.specials else None
        return ReplyGrammar(thought, request.thinking).text(request.schema)

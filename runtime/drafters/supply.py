"""Loads the plan's drafter, and puts together the one that each reply uses."""

from collections.abc import Mapping

from runtime.backends.backend import Backend
from runtime.drafters.drafter import Chain, Drafter, Guesser
from runtime.drafters.head import HeadDrafter
from runtime.drafters.ngram import NgramDrafter
from runtime.drafters.settings import DraftSettings
from runtime.drafters.small_model import SmallModelDrafter
from runtime.drafters.tuner import DraftLimits, Experience, Tuner
from runtime.execution.devices import Device
from runtime.execution.engine import Engine
from runtime.execution.head_engine import HeadEngine
from runtime.execution.plan import Plan
from runtime.execution.sequence import Sequence
from runtime.execution.stage_loader import StageLoader
from runtime.models.draft_head import DraftHead
from runtime.request import Request


class DrafterSupply:
    def __init__(self, plan: Plan, backends: Mapping[Device, Backend], target: Engine) -> None:
        self._target, self._experience = target, Experience()
        self._loaded: HeadEngine | Sequence | None = None
        self.loaders: list[StageLoader] = []  # whose state is kept with the target's
        if plan.drafter and isinstance(plan.drafter.model, DraftHead):
            self._loaded = HeadEngine(plan.drafter, backends)
            self.loaders.append(self._loaded.loader)
        elif plan.drafter:
            self._loaded = Sequence(Engine(plan.drafter, backends))
        # A head cannot catch up, so it follows all of a history that may be used again.
        self._must_follow = bool(self.loaders and plan.target.settings.snapshots)

    def forget(self) -> None:
        self._experience = Experience()
        if isinstance(self._loaded, Sequence):
            self._loaded.rewind(0)

    def drafter(self, drafting: DraftSettings, request: Request, done: int) -> Drafter:
        """`done` tokens of the reply exist already."""
        ngrams, model = NgramDrafter(drafting.ngram_size), self._guesser(drafting, request)
        if drafting.tunes:
            reply = None if self._must_follow or request.max_tokens is None else request.max_tokens - done
            limits = DraftLimits(drafting.ngram, drafting.model, drafting.shortest, len(request.prompt) + done, reply)
            return Tuner(ngrams, model, limits, self._experience)
        drafters: list[tuple[Drafter, int]] = [(ngrams, drafting.ngram)] if drafting.ngram else []
        return Chain(drafters + ([(model, drafting.model)] if model else []), drafting.shortest)

    def _guesser(self, drafting: DraftSettings, request: Request) -> Guesser | None:
        own, target = self._loaded, self._target
        if isinstance(own, HeadEngine) and (drafting.model or self._must_follow):
            return HeadDrafter(own, target, request.sampling, drafting.model, drafting.min_probability)
        if isinstance(own, Sequence) and drafting.model:
            return SmallModelDrafter(own, request.sampling, target.vocabulary, drafting.min_probability)
        return None

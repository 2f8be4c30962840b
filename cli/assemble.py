"""Loads the models of a plan. This is where torch is first needed."""

from cli import plan_report
from cli.draft_plan import Drafts
from cli.flags import DraftFlags
from cli.messages import say
from runtime.drafters.drafter import Chain, Drafter
from runtime.drafters.head import HeadDrafter
from runtime.drafters.ngram import NgramDrafter
from runtime.drafters.small_model import SmallModelDrafter
from runtime.execution.engine import Engine
from runtime.execution.head_engine import HeadEngine
from runtime.execution.open_backends import open_backends
from runtime.execution.plan import Plan
from runtime.generation.sampling import Sampling
from runtime.models.draft_head import DraftHead


def load(plan: Plan, threads: int, drafts: Drafts, flags: DraftFlags, sampling: Sampling) -> tuple[Engine, Drafter]:
    backends = open_backends(plan, threads if threads > 0 else None)
    names = {device: backend.description for device, backend in backends.items()}
    places = [
        f"{p.model.file.path.name} on {plan_report.placement(p, names)}" for p in (plan.target, plan.drafter) if p
    ]
    say(f"{'; drafter '.join(places)}, context {plan.target.settings.context}, seed {sampling.seed}")
    target = Engine(plan.target, backends)
    drafters: list[tuple[Drafter, int]] = []
    if drafts.ngram is not None:
        drafters.append((NgramDrafter(flags.ngram_size), drafts.ngram))
    if plan.drafter and isinstance(plan.drafter.model, DraftHead):
        head = HeadDrafter(HeadEngine(plan.drafter, backends), target, sampling, drafts.longest, flags.min_probability)
        drafters.append((head, drafts.longest))
    elif plan.drafter:
        small = SmallModelDrafter(Engine(plan.drafter, backends), sampling, target.vocabulary, flags.min_probability)
        drafters.append((small, drafts.longest))
    return target, Chain(drafters, flags.shortest)

"""Runs generations and keeps everything that the promise covers."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from longdraft.runtime.drafters.head import HeadDrafter
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.drafters.small_model import SmallModelDrafter
from longdraft.runtime.engine.head_runner import HeadRunner
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.generation.events import Finished, Token
from longdraft.runtime.generation.generation import Generation
from longdraft.runtime.generation.request_state import RequestState
from longdraft.runtime.generation.scheduler import Scheduler, run_alone
from longdraft.runtime.models.heads.dflash import DFlash
from longdraft.runtime.models.heads.eagle3 import Eagle3
from longdraft.runtime.models.heads.mtp import Mtp
from longdraft.runtime.models.model import Model, Taps
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Stage
from longdraft.runtime.request import Request
from longdraft.runtime.sampling import Sampling
from tests.support.backends import cache_types, same_bits

GREEDY = Sampling(0, temperature=0)
SAMPLED = Sampling(7, temperature=1.1)
PENALIZED = Sampling(8, top_k=0, repeat_penalty=1.4, frequency_penalty=0.6, presence_penalty=0.7, repeat_last_n=20)
NOISY = Sampling(3, temperature=6, top_k=0, top_p=1, min_p=0)  # the shared noise makes a random head often right
GREEDY_PENALIZED = Sampling(0, temperature=0, presence_penalty=5)


def placed(model, settings, backends, cuts=(), host=None, offload=()):
    """What a runner is made of. `offload` has each stage's `cache_slots` and `streams_experts`."""
    devices = {each: Device(str(id(each)), each.name, 0) for each in [*backends, host] if each}
    hosting = (devices[host], frozenset(model.layers_with_experts), *offload) if host else ()
    runs = map(range, [0, *cuts], [*cuts, len(model.units)])
    stages = tuple(Stage(devices[each], units, *hosting) for each, units in zip(backends, runs, strict=True))
    stages = tuple(replace(x, hosted=x.hosted & set(x.units)) for x in stages) if offload else stages
    return ModelPlan(model, settings, stages), {device: each for each, device in devices.items()}


class ByModel(NamedTuple):
    """Drafts of a fixed length, by a head or a small model."""

    model: object
    longest: int = 3
    ngram: int = 0  # the longest n-gram draft, which comes first
    ngram_size: int = 1

    @property
    def settings(self):
        return DraftSettings(self.ngram, self.ngram_size, self.longest)


def by_small_model(runner, target, longest, ngram=0):
    return ByModel(SmallModelDrafter(runner, target.vocabulary), longest, ngram)


def by_ngrams(size, longest):
    return ByModel(None, 0, longest, size)


def with_head(file, head_file, backend, longest=3, draft_host=None, **settings):
    """A tapped target, and a drafter on its last back end."""
    head = {"dflash": DFlash, "eagle3": Eagle3}.get(head_file.architecture, Mtp).attach(head_file, Model.read(file))
    target = WatchedRunner(file, backend, taps=head.taps, **settings)
    runner = HeadRunner(*placed(head, target.settings, [target.stages[-1].backend], host=draft_host))
    return target, ByModel(HeadDrafter(runner, target), longest)


class Watching:
    """For a runner. It keeps the logits last computed for each position.

    Those of a rejected row are replaced by the true ones.
    """

    def _collect(self, step):
        outcomes = super()._collect(step)
        for rows, outcome in zip(step, outcomes, strict=True):
            logits = torch.tensor(self.sampler.logits[outcome.first_scored :][: rows.scored].cpu().numpy())
            self.saw(rows, dict(enumerate(logits, rows.end - rows.scored)))
        return outcomes

    def saw(self, rows, logits):
        self.seen |= logits


class WatchedRunner(Watching, ModelRunner):
    def __init__(
        self, file, backend, context=512, cache="f16", cuts=(), host=None, taps=None, watch=None, offload=(), **settings
    ):
        """`cuts` are the units at which a new stage starts. `backend` is one for all stages, or a list.

        `host` is a back end for all experts.
        """
        model = replace(Model.read(file), taps=taps or Taps())
        settings = EngineSettings(context, cache_types=cache_types(cache), **settings)
        backends = backend if isinstance(backend, list) else [backend] * (len(cuts) + 1)
        super().__init__(*placed(model, settings, backends, cuts, host, offload), watch)
        self.seen = {}
        self._fed = []
        self.caches = [cache for state in self.states for cache in state.caches.values()]
        self.memories = [memory for state in self.states for memory in state.memories.values()]

    def feed(self, position, ids, scored):
        self._fed[position:] = ids
        return self.step_alone(Rows.committed(position, ids, scored, self._fed))


@dataclass
class Run:
    tokens: list
    logits: torch.Tensor
    text: str
    finished: Finished

    def assert_same_as(self, other):
        assert self.tokens == other.tokens, "the tokens differ"
        assert same_bits(self.logits, other.logits), "the logits differ"
        assert (self.text, self.finished.reason) == (other.text, other.finished.reason)


def generate(runner, prompt, sampling, count, drafter=None, constraint=None, scheduler=None, **rules):
    """`drafter` is a `ByModel`, or a stand-in for the n-gram drafter. With no `scheduler`, nothing is reused."""
    generation = Generation(Request(prompt, sampling, count, **rules), runner.context, b"<%d>".__mod__, constraint)
    if isinstance(drafter, ByModel):
        scheduler, request = scheduler or Scheduler(runner, drafter.model), RequestState(generation, drafter.settings)
    else:
        request = RequestState(generation, DraftSettings(ngram=15 if drafter else 0), drafter)
    events = list(run_alone(scheduler or Scheduler(runner), request))
    tokens = [event.id for event in events if isinstance(event, Token)]
    logits = torch.stack([runner.seen[len(prompt) - 1 + i] for i in range(len(tokens))])
    return Run(tokens, logits, "".join(getattr(event, "text", "") for event in events), events[-1])


def all_logits(runner, ids):
    """The logits after each of `ids`."""
    runner.sampler.set(0, GREEDY.packed(runner.vocabulary))
    for start in range(0, len(ids), 16):
        runner.feed(start, ids[start : start + 16], len(ids[start : start + 16]))
    return torch.stack([runner.seen[i] for i in range(len(ids))])


def random_prompt(length, seed=0):
    return np.random.default_rng(seed).integers(3, 260, length).tolist()


class ScriptedDrafter:
    """Replays a known text. Each entry of the script is a draft's length, and how many of its tokens are right."""

    def __init__(self, text, script):
        self.text, self.script = text, list(script)

    def follow(self, tokens, length):
        pass

    def propose(self, tokens, limit):
        length, right = self.script.pop(0) if self.script else (0, 0)
        draft = self.text[len(tokens) :][: min(length, limit)]
        return [token if i != right else (token + 1) % 200 for i, token in enumerate(draft)]


def drafted(runner, prompt, sampling, plain, script):
    """Run the script, and check that each of its cases happened and that nothing changed."""
    drafter = ScriptedDrafter(prompt + plain.tokens, script)
    run = generate(runner, prompt, sampling, len(plain.tokens), drafter)
    run.assert_same_as(plain)
    stats = run.finished.stats
    assert not drafter.script
    assert [stats.drafted, stats.accepted] == np.sum(script, 0).tolist()
    return run

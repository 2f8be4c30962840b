"""The runner of rank 0, in a model that is split over hosts.

Ranks 1, 2 and so on hold the first layers, in that order. Rank 0 holds the last layers and the output head, so the
logits, the sampler and the drafters are all beside the scheduler. A step is one trip round the ring.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.engine.model_runner import ModelRunner, row_count
from longdraft.runtime.engine.rows import Outcome, Rows
from longdraft.runtime.engine.stage_state import StageState
from longdraft.runtime.engine.state_store import StateStore
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.limits import longest_load_seconds
from longdraft.runtime.planning.plan import ModelPlan
from longdraft.runtime.ranks.activations import card_senders, take_activations
from longdraft.runtime.ranks.leader import Leader
from longdraft.runtime.ranks.plain_data import plan_fields, step_fields
from longdraft.runtime.ranks.ring_store import RingStore


class RingRunner(ModelRunner):
    def __init__(
        self, placed: ModelPlan, backends: Mapping[Device, Backend], leader: Leader, step_seconds: float
    ) -> None:
        """A step that takes the other ranks longer than `step_seconds` counts as hung."""
        own, ring = placed.on_rank(0), leader.ring
        with ring.deadline(longest_load_seconds(placed.model.file.nbytes), "Loading the model"):
            leader.send("load", plan_fields(placed))  # the ranks load at the same time
            ring.link_cards(card_senders(placed, ring.size), backends[own.stages[0].device].device)
            super().__init__(own, backends)
            self._ranks = leader.answer(leader.send("describe", {"ranks": []})).fields["ranks"]
        self._lookback = max(rank["lookback"] for rank in self._ranks)
        self._leader = leader
        self._step_seconds = step_seconds
        self._has_first_layer = own.stages[0].units.start == 0
        self.rank_count = ring.size
        self.stage_count = len(placed.stages)
        self.streams_experts = any(stage.streams_experts for stage in placed.stages)
        self.backend_names = "+".join(sorted({device.backend for device in placed.devices}))

    def state_store(self, head: StageState | None = None) -> StateStore:
        return RingStore(self.states, head, self._leader, self._ranks)

    def start(self, step: Sequence[Rows]) -> int:
        """Send a step to the other ranks, and return its number. Steps must be finished in the same order."""
        self._guard.shape_of(step, self.settings.shapes)
        return self._leader.send("step", {"spans": step_fields(step, self._lookback)})

    def finish(self, number: int, step: Sequence[Rows]) -> list[Outcome]:
        answer = self._leader.answer(number, self._step_seconds)
        self._leader.drop_answers_before(number)
        if not self._has_first_layer:
            take_activations(answer, self.stages[0], row_count(step))
        return super().step(step)

    def step(self, step: Sequence[Rows]) -> list[Outcome]:
        return self.finish(self.start(step), step)

    def pipeline(self, steps: Sequence[Sequence[Rows]]) -> Iterator[list[Outcome]]:
        started = deque[tuple[int, Sequence[Rows]]]()
        for step in steps:
            started.append((self.start(step), step))
            if len(started) == self.rank_count:
                yield self.finish(*started.popleft())
        while started:
            yield self.finish(*started.popleft())

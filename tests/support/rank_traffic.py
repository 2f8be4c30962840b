"""Rank 0 of `test_ranks.py`. It serves random traffic on the ring, and compares each reply with that of one process.

It prints the counts of what happened, as a line of JSON for each model.
"""

import json
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from longdraft.runtime.config.options import LoadOptions, ModelSource
from longdraft.runtime.drafters.head import HeadDrafter
from longdraft.runtime.engine.head_runner import HeadRunner
from longdraft.runtime.generation.overlapping import OverlappingScheduler
from longdraft.runtime.models.heads.dflash import DFlash
from longdraft.runtime.models.heads.mtp import Mtp
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.planning.plan import ModelPlan
from longdraft.runtime.planning.settings import EngineSettings
from longdraft.runtime.planning.stage import Stage
from longdraft.runtime.ranks.leader import Leader
from longdraft.runtime.ranks.ring import Ring
from longdraft.runtime.ranks.ring_runner import RingRunner
from longdraft.runtime.storage.arithmetic import release
from tests.runtime.generation.test_many_sequences import CONTEXT, Models
from tests.support.backends import cache_types
from tests.support.runs import WatchedRunner, Watching, by_small_model, placed
from tests.support.traffic import Traffic, forked_clients, random_clients


class WatchedRing(Watching, RingRunner):
    """It counts the steps in flight that decode. A prompt's chunks would overlap with one sequence alone."""

    decoding = frozenset()
    most_in_flight = 0

    def start(self, step):
        number = super().start(step)
        if any(rows.scored for rows in step):
            self.decoding |= {number}
        self.most_in_flight = max(self.most_in_flight, len(self.decoding))
        return number

    def finish(self, number, step):
        self.decoding = {later for later in self.decoding if later > number}
        return super().finish(number, step)


def on_ring(leader, models, **settings):
    """A runner that has some layers on every rank, and its draft model."""
    model, head = Model.read(models.file), None
    if models.drafter != "small model":
        head = (Mtp if models.drafter == "mtp" else DFlash).attach(models.head, model)
        model = replace(model, taps=head.taps)
    own = Device("CPU", "cpu", 0)
    devices = [*(machine.cpu for machine in leader.machines), own]
    cuts = [len(model.units) * index // len(devices) for index in range(len(devices) + 1)]
    stages = tuple(map(Stage, devices, map(range, cuts, cuts[1:])))
    assert all(stage.units for stage in stages)
    plan = ModelPlan(model, EngineSettings(CONTEXT, cache_types=cache_types(models.cache), **settings), stages)
    runner = WatchedRing(plan, {own: models.backend}, leader, 120)
    if head:
        return runner, HeadDrafter(HeadRunner(*placed(head, runner.settings, [models.backend])), runner)
    small = WatchedRunner(models.file, models.backend, CONTEXT, models.cache, **settings)
    return runner, by_small_model(small, runner, 4).model


def main(folder, seed, *cases):
    with closing(Ring(60)) as ring:
        leader = Leader(ring, release())
        for case in cases:
            (own_folder := Path(folder, case)).mkdir()
            models, rng = Models(own_folder, case, "cpu", threads=1), np.random.default_rng(int(seed))
            leader.handshake(LoadOptions(ModelSource(models.file.path), backend="cpu"), models.file)
            clients = random_clients(models.alone, rng, 24)
            runner, draft_model = on_ring(leader, models, slots=6, spare_pages=2, snapshots=3, chunk=64)
            traffic = Traffic(runner, draft_model, rng, OverlappingScheduler)
            forks = forked_clients(models.alone, rng, 6)
            traffic.serve(clients)
            traffic.serve(forks, arrival=1)
            for client in clients + forks:
                client.assert_as_alone()
            print(json.dumps(dict(traffic.events) | {"steps in flight": runner.most_in_flight}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

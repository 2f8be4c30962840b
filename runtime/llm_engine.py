"""The models that the flags name: checked, planned, and handed to a runner. Commands that generate start here."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import typer

from longdraft.cli.flags.groups import DeviceFlags
from longdraft.cli.flags.load import COMMAND_LINE, EngineFlags, load_options
from longdraft.cli.process import on_ctrl_c
from longdraft.cli.terminal.messages import note, say
from longdraft.runtime.backends.sizes import MAX_SLOTS
from longdraft.runtime.config.prepare import PreparedModel, find_machine
from longdraft.runtime.doctor.card_check import in_worker_of, with_checked_cards
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.generation.events import Event, Opened
from longdraft.runtime.planning import plan_report
from longdraft.runtime.planning.devices import share_of_host, this_machine
from longdraft.runtime.planning.limits import usable_cpus
from longdraft.runtime.planning.planner import PlanRequest
from longdraft.runtime.storage.provenance import Provenance
from longdraft.runtime.worker.job import Job, Setup
from longdraft.runtime.worker.runner import Runner

if TYPE_CHECKING:
    from longdraft.runtime.ranks.leader import Leader


def obey_list_devices(devices: DeviceFlags) -> None:
    if devices.list_devices:
        print(plan_report.device_list(this_machine(devices.backend, note)))
        raise typer.Exit


class Prepared(PreparedModel):
    def __init__(
        self,
        flags: EngineFlags,
        recovers: bool,
        patience: float | None = None,
        ranks: Leader | None = None,
        checks_cards: bool = True,
    ) -> None:
        """With `ranks`, the model is split over hosts. This process then holds the engine, and does not recover."""
        obey_list_devices(flags.devices)
        super().__init__(load_options(flags), COMMAND_LINE)
        self.flags = flags
        # Each identity is taken now, and travels with the plan. A worker checks it whenever it loads that file.
        self.identity = self.target.file.identity
        self.stamp = self.target.file.stamp
        self.drafter_identity = self.drafts.model.file.identity if self.drafts.model else None
        _ = self.tokenizer  # a tokenizer that cannot be used is refused before any work
        self.ranks = ranks
        if ranks:
            ranks.handshake(self.options, self.target.file)
        self.runner = Runner(recovers and not ranks, self._announce, patience)
        self._checks_cards = checks_cards  # `doctor` examines a card even if it has failed its check
        self._seed = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.close()

    @property
    def context(self) -> int:
        return self.setup.plan.target.settings.context

    def provenance(self) -> dict[str, Any]:
        """The JSON field of that name, for the plan that was settled."""
        placed = self.setup.plan.target
        return Provenance.of(placed).report() | {"placement_flags": plan_report.placement_flags(placed, self.offered)}

    def use_flags(self, flags: EngineFlags) -> None:
        """For the plans that follow. The files stay the same."""
        self.flags = flags
        self.options = load_options(flags)

    def plan_request(self, shortest_context: int = 1, snapshots: int = 0) -> PlanRequest:
        machine = find_machine(self.options, COMMAND_LINE, self.runner.probe)
        if self.ranks:
            machine = replace(share_of_host(machine), others=self.ranks.machines)
        request = replace(self.plan_request_on(machine, snapshots), shortest_context=shortest_context)
        if not self._checks_cards:
            return request
        return with_checked_cards(request, self.options.backend, COMMAND_LINE, in_worker_of(self.runner))

    def settle(self, plan_request: PlanRequest, seed: int, slots: int | None = 1, most_slots: int = MAX_SLOTS) -> None:
        """Make the plan, or refuse. Nothing is loaded until it is needed."""
        plan, plan_request = self.plan(plan_request, slots, most_slots)
        plan_report.accept(plan, plan_request, wants_mapping=self.options.map_limit != 0)
        self.offered = plan_request.target.devices
        self.setup = Setup(plan, self.options.threads, ranks=self.ranks)
        self._seed = seed
        threads, usable = self.options.threads or 0, usable_cpus()
        if threads > usable and any(use.device.backend != "cuda" for use in plan.uses):
            note(f"-t {threads} is more than the CPUs that this process may use ({usable}), which makes it slower")

    def load(self) -> None:
        """Before the first job. After a failure, that job loads the models again, and recovers as any would."""
        try:
            self.runner.load(self.setup)
        except RunFailure as error:
            if not self.runner.recovers:
                raise
            note(f"{error}\nA fresh process will take over.")

    def events(self, job: Job) -> Iterator[Event]:
        return self.runner.events(self.setup, job)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        with on_ctrl_c(self.runner.interrupt):
            yield

    def _announce(self, opened: Opened) -> None:
        plan = self.setup.plan
        names = {use.device: opened.descriptions.get(use.device.name, use.device.name) for use in plan.uses}
        loaded = filter(None, (plan.target, plan.drafter))
        places = [f"{each.model.file.path.name} on {plan_report.placement(each, names)}" for each in loaded]
        slots = f", {plan.target.settings.slots} slots" if plan.target.settings.slots > 1 else ""
        seed = f", seed {self._seed}" if self._seed >= 0 else ""
        say(f"{'; drafter '.join(places)}, context {self.context}{slots}{seed}")

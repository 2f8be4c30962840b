"""The models that the flags name: checked, planned, and handed to a runner. Commands that generate start here."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, Self

import typer

from cli import plan_report
from cli.draft_plan import affordable, named_kinds, plan_drafts
from cli.flags import DeviceFlags, DraftFlags, MemoryFlags, ModelFlags
from cli.messages import note, say
from cli.models import open_target
from cli.plan_request import find_machine, longest_context, make_wishes
from gguf_loader.tokenizer import Tokenizer
from runtime.errors import RunFailure
from runtime.execution.limits import usable_cpus
from runtime.execution.planner import PlanRequest, make_plan
from runtime.generation.events import Event, Opened
from runtime.models.model import Model
from runtime.runs.job import Job, Setup
from runtime.runs.runner import Runner


class EngineFlags(NamedTuple):
    source: ModelFlags
    draft: DraftFlags
    memory: MemoryFlags
    devices: DeviceFlags


def obey_list_devices(devices: DeviceFlags, draft: DraftFlags) -> None:
    if devices.list_devices:
        print(plan_report.device_list(find_machine(devices, draft)))
        raise typer.Exit


class Prepared:
    def __init__(self, flags: EngineFlags, recovers: bool, patience: float | None = None) -> None:
        obey_list_devices(flags.devices, flags.draft)
        self.flags, kinds = flags, named_kinds(flags.draft)
        self.target = Model.read(open_target(flags.source))
        self.identity = self.target.file.identity
        self.drafts = plan_drafts(self.target, kinds, flags.draft, flags.source)
        # Each identity is taken now, and travels with the plan. A worker checks it whenever it loads that file.
        self.drafter_identity = self.drafts.model.file.identity if self.drafts.model else None
        self.tokenizer, self.longest = Tokenizer(self.target.file), longest_context(self.target, flags.memory)
        self.runner, self._seed = Runner(recovers, self._announce, patience), -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.close()

    @property
    def context(self) -> int:
        return self.setup.plan.target.settings.context

    def plan_request(self, shortest_context: int = 1, snapshots: int = 0) -> PlanRequest:
        _, draft, memory, devices = self.flags
        machine = find_machine(devices, draft, self.runner.probe)
        plan_request = make_wishes(machine, self.target, self.drafts.model, devices, memory, draft, snapshots)
        return replace(plan_request, shortest_context=shortest_context)

    def settle(self, plan_request: PlanRequest, seed: int) -> None:
        """Make the plan, or refuse. Nothing is loaded until it is needed."""
        self.drafts, plan_request = affordable(self.drafts, plan_request)
        plan_report.accept(plan := make_plan(plan_request), plan_request)
        threads, self._seed, self.offered = self.flags.devices.threads, seed, plan_request.target.devices
        self.setup = Setup(plan, threads if threads > 0 else None)
        if threads > (usable := usable_cpus()) and any(use.device.backend != "cuda" for use in plan.uses):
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
        before = signal.signal(signal.SIGINT, lambda *_: self.runner.interrupt())
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def _announce(self, opened: Opened) -> None:
        plan = self.setup.plan
        names = {use.device: opened.descriptions.get(use.device.name, use.device.name) for use in plan.uses}
        loaded = filter(None, (plan.target, plan.drafter))
        places = [f"{each.model.file.path.name} on {plan_report.placement(each, names)}" for each in loaded]
        say(f"{'; drafter '.join(places)}, context {self.context}, seed {self._seed}")

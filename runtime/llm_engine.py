"""The engine's front door. Whatever generates text starts here, as vLLM's front ends start from its LLMEngine.

The constructor checks the files from their headers. `plan_memory` makes the memory plan.
`Executor.load`, or else the first job, loads the weights. `Executor.submit` and `Executor.reports` are vLLM's
`add_request` and `step`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Self

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note, say
from longdraft.runtime.backends.sizes import MAX_SLOTS
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.config.names import COMMAND_LINE
from longdraft.runtime.config.options import Frontend, LoadOptions, Placing
from longdraft.runtime.config.prepare import PreparedModel, find_machine
from longdraft.runtime.doctor.card_check import CardFailed, in_worker_of, with_checked_cards
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.generation.events import Event, Opened
from longdraft.runtime.generation.serving import Serving
from longdraft.runtime.planning import plan_report
from longdraft.runtime.planning.devices import Device, Machine
from longdraft.runtime.planning.limits import usable_cpus
from longdraft.runtime.planning.machines import share_of_host
from longdraft.runtime.planning.planner import PlanInputs, make_plan, with_longest_context
from longdraft.runtime.planning.slot_planner import with_prefix_cache, with_snapshots
from longdraft.runtime.request import Request
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.storage.arithmetic import device_kinds
from longdraft.runtime.storage.provenance import Provenance
from longdraft.runtime.storage.run_header import RecordedPlacement
from longdraft.runtime.worker.executor import Executor
from longdraft.runtime.worker.job import DiskCache, Job, Setup

if TYPE_CHECKING:
    from longdraft.runtime.ranks.leader import Leader

RUN_SNAPSHOTS, TURN_SNAPSHOTS = 3, 4  # for a run that keeps its state on disk, and for chats, batches and servers


@dataclass(frozen=True)
class Workload:
    """What the memory plan must allow for."""

    shortest_context: int = 1
    longest_context: int | None = None  # more would be of no use
    snapshots: int = 0  # of recurrent state
    slots: int | None = 1  # None follows the devices and the free memory
    most_slots: int = MAX_SLOTS  # that the work can fill
    placement: RecordedPlacement | None = None  # of a saved run. It is kept if this machine allows.
    cache_mebibytes: int | None = None  # for a server: the RAM that cached prefixes may take. -1 has no limit.
    on_disk: Literal["prompts", "replies"] | None = None  # what goes to the disk cache. Replies include their prompts.
    # For one of a server's several models: each device's free memory without the others, by the device's name.
    free_memory: Mapping[str, int] | None = None


class LLMEngine(PreparedModel):
    # `plan_memory` sets these.
    setup: Setup
    offered: tuple[Device, ...]  # the devices that the plan could choose from
    provenance: dict[str, Any]

    def __init__(
        self,
        options: LoadOptions,
        recovers: bool = True,
        patience: float | None = None,
        ranks: Leader | None = None,
        checks_cards: bool = True,
        must_fit_here: bool = True,
    ) -> None:
        """With `ranks`, the model is split over hosts. This process then holds the weights, and does not recover.

        With `must_fit_here`, a model that does not fit this machine is refused before it is downloaded.
        """
        self.executor = Executor(recovers and not ranks, self._announce, patience)
        self._must_fit_here = must_fit_here and not ranks
        try:
            super().__init__(options, COMMAND_LINE)
        except BaseException:
            self.executor.close()  # a worker may have started, to look for cards
            raise
        # Each identity is taken now, and travels with the plan. A worker checks it whenever it loads that file.
        self.identity = self.target.file.identity
        self.stamp = self.target.file.stamp
        self.drafter_identity = self.drafts.model.file.identity if self.drafts.model else None
        _ = self.tokenizer  # a tokenizer that cannot be used is refused before any work
        self.ranks = ranks
        if ranks:
            ranks.handshake(self.options, self.target.file)
        self._checks_cards = checks_cards  # `doctor` examines a card even if it has failed its check
        self.departures: list[str] = []  # from the model's own settings, for the line that announces the load
        self._seed = -1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.executor.shut_down()

    def replace_executor(self) -> None:
        """After a `shut_down`, the same plan can be loaded again."""
        self.executor = Executor(self.executor.recovers, self._announce)

    @property
    def context(self) -> int:
        return self.setup.plan.target.settings.context

    def machine_to_check(self, frontend: Frontend) -> Machine | None:
        return find_machine(self.options, frontend, self.executor.probe) if self._must_fit_here else None

    def plan_memory(self, workload: Workload, seed: int = -1) -> None:
        """Make the plan, or refuse. The seed is only for the line that announces the load."""
        inputs = self._pinned(workload) if workload.placement else self._plan_inputs(workload)
        if workload.longest_context:
            inputs = with_longest_context(inputs, workload.longest_context)
        plan, inputs = self.plan(inputs, workload.slots, workload.most_slots)
        plan_report.accept(plan, inputs, wants_mapping=self.options.map_limit != 0)
        serving, disk_cache, options = None, None, self.options
        if workload.cache_mebibytes is not None:
            room = workload.cache_mebibytes << 20 if workload.cache_mebibytes >= 0 else sys.maxsize
            plan, idle_pages = with_prefix_cache(plan, room, inputs.margin, workload.free_memory is not None)
            serving = Serving(idle_pages)
        if workload.on_disk and options.disk_cache and options.disk_cache_limit and not self.ranks:
            plan = with_snapshots(plan, RUN_SNAPSHOTS, inputs.margin // 2)
            disk_cache = DiskCache(options.disk_cache_limit, keeps_replies=workload.on_disk == "replies")
        self.setup = Setup(plan, options.threads, serving, self.ranks, disk_cache)
        self.offered, self._seed = inputs.target.devices, seed
        flags = plan_report.placement_flags(plan.target, self.offered)
        self.provenance = Provenance.of(plan.target).report() | {"placement_flags": flags}
        threads, usable = self.options.threads or 0, usable_cpus()
        if threads > usable and any(use.device.backend != "cuda" for use in plan.uses):
            note(f"-t {threads} is more than the CPUs that this process may use ({usable}), which makes it slower")

    def load(self) -> None:
        """Before the first job. After a failure, that job loads the models again, and recovers as any would."""
        try:
            self.executor.load(self.setup)
        except RunFailure as error:
            if not self.executor.recovers:
                raise
            note(f"{error}\nA fresh process will take over.")

    def collector(self, request: Request, parsing: ParseSettings) -> ReplyCollector:
        return ReplyCollector(request, parsing, self.tokenizer.piece, self.provenance)

    def events(self, job: Job, collector: ReplyCollector | None = None) -> Iterator[Event]:
        """For a caller with one job at a time. The job ends when its collector finds a stop string."""
        if collector:
            collector.on_stop = self.executor.stop_all
        return self.executor.events(self.setup, job)

    def _plan_inputs(self, workload: Workload) -> PlanInputs:
        machine = find_machine(self.options, COMMAND_LINE, self.executor.probe)
        if workload.free_memory:
            machine = machine.with_free(workload.free_memory)
        if self.ranks:
            machine = replace(share_of_host(machine), others=self.ranks.machines)
        inputs = replace(self.plan_inputs_on(machine, workload.snapshots), shortest_context=workload.shortest_context)
        if not self._checks_cards:
            return inputs
        check = in_worker_of(self.executor)
        had_experts_in_ram = bool(workload.placement and workload.placement.experts_on_cpu)
        return with_checked_cards(inputs, self.options.backend, COMMAND_LINE, check, had_experts_in_ram)

    def _pinned(self, workload: Workload) -> PlanInputs:
        try:
            inputs = self._plan_inputs(workload)
        except CardFailed:
            raise
        except BadInput:  # the run was saved on other devices
            self.options = _without_devices(self.options)
            inputs = self._plan_inputs(workload)
        recorded = workload.placement
        if not recorded or (self.ranks and recorded.offloaded < len(self.target.units)):
            return inputs
        split = replace(inputs.target, offloaded=recorded.offloaded, hosted=frozenset(recorded.experts_on_cpu))
        if any(recorded.shares) and len(recorded.shares) == len(split.devices):
            split = replace(split, shares=tuple(recorded.shares))
        pinned = replace(inputs, target=split)
        if not (as_recorded := make_plan(pinned)).fits():
            return inputs
        # Free memory may place portable experts anew, since that leaves the text as it is.
        if self.target.portable_layers:
            free = make_plan(inputs)
            if free.fits() and device_kinds(free.target) == device_kinds(as_recorded.target):
                return inputs
        return pinned

    def _announce(self, opened: Opened) -> None:
        plan = self.setup.plan
        names = {use.device: opened.descriptions.get(use.device.name, use.device.name) for use in plan.uses}
        loaded = filter(None, (plan.target, plan.drafter))
        places = [f"{each.model.file.path.name} on {plan_report.placement(each, names)}" for each in loaded]
        slots = f", {plan.target.settings.slots} slots" if plan.target.settings.slots > 1 else ""
        seed = f", seed {self._seed}" if self._seed >= 0 else ""
        departures = f"; unlike the model's own settings: {', '.join(self.departures)}" if self.departures else ""
        say(f"{'; drafter '.join(places)}, context {self.context}{slots}{seed}{departures}")


def _without_devices(options: LoadOptions) -> LoadOptions:
    old = options.placing
    placing = Placing(key_type=old.key_type, value_type=old.value_type, exact_tail=old.exact_tail)
    draft = replace(options.draft, placing=replace(options.draft.placing, devices=None))
    return replace(options, placing=placing, draft=draft, backend="auto", main_device=None, shares=())

"""The one way to get from options to a checked model and its memory plan."""

from dataclasses import replace
from functools import cached_property

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.progress import note_once
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer, check_tokenizer
from longdraft.runtime.backends.sizes import MAX_SLOTS
from longdraft.runtime.chat.prompter import Prompter
from longdraft.runtime.config.drafter_choice import affordable, check_draft_options, choose_drafter
from longdraft.runtime.config.model_files import open_target
from longdraft.runtime.config.options import DraftOptions, Frontend, LoadOptions
from longdraft.runtime.config.plan_inputs import longest_context, make_plan_inputs
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Machine
from longdraft.runtime.planning.expert_offload import with_expert_offload
from longdraft.runtime.planning.machines import Probe, probe_here, this_machine
from longdraft.runtime.planning.plan import Plan
from longdraft.runtime.planning.plan_report import refuse_unless_it_fits
from longdraft.runtime.planning.planner import PlanInputs, make_plan
from longdraft.runtime.planning.slot_planner import usual_slots, with_slots
from longdraft.runtime.requests.builder import RequestBuilder


def find_machine(options: LoadOptions, frontend: Frontend, probe: Probe = probe_here) -> Machine:
    devices = options.placing.devices
    only = None if devices is None else f"{devices},{options.draft.placing.devices}"
    return this_machine(options.backend, frontend.note, only, probe)


class PreparedModel:
    """A target and its drafter, checked from their headers."""

    def __init__(self, options: LoadOptions, frontend: Frontend, file: ModelFile | None = None) -> None:
        """`file` is the target's, if the caller has opened it already."""
        check_draft_options(options.draft, frontend)
        self.options = options
        self._frontend = frontend
        file = file or open_target(options.source, frontend, self._check_before_download)
        self.target = Model.read(file)
        self.drafts = choose_drafter(self.target, options.draft, options.source, frontend)
        self.longest = longest_context(self.target, options)

    def _check_before_download(self, header: ModelFile) -> None:
        """A drafter is left out: the model must fit without one, and an unusable one is found out soon enough."""
        frontend = self._frontend.without_notes()
        preview = PreparedModel(replace(self.options, draft=DraftOptions(kinds=())), frontend, header)
        check_tokenizer(header)
        if machine := self.machine_to_check(frontend):
            refuse_unless_it_fits(*preview.plan(preview.plan_inputs_on(machine)))

    def machine_to_check(self, frontend: Frontend) -> Machine | None:
        """The machine that a model must fit before it is downloaded, if there is one."""
        return None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.target.file)

    def builder(self, template: str | None = None) -> RequestBuilder:
        """`template` replaces the model's chat template. An empty one means raw text."""
        prompter = Prompter.of(self.target.file, self.tokenizer, template)
        return RequestBuilder(self.target, self.tokenizer, prompter, self.longest, note_once)

    def plan_inputs_on(self, machine: Machine, snapshots: int = 0) -> PlanInputs:
        return make_plan_inputs(machine, self.target, self.drafts.model, self.options, snapshots, self._frontend)

    def plan(self, inputs: PlanInputs, slots: int | None = 1, most_slots: int = MAX_SLOTS) -> tuple[Plan, PlanInputs]:
        """Return the plan, which may not fit, and the inputs without any drafter that was given up.

        With no number of slots, it follows from the devices and the free memory. The work can fill only `most_slots`.
        """
        note, spell = self._frontend
        self.drafts, inputs = affordable(self.drafts, inputs, self._frontend)
        plan = make_plan(inputs)
        wanted = min(slots or usual_slots(plan), most_slots)
        # A context that was stretched to fit leaves only the margin. Slots that the user asked for may take it all.
        caches_experts = bool(plan.target.portable_hosted_layers) and inputs.offload.cache_bytes != 0
        plan = with_slots(plan, wanted, 0 if slots else inputs.margin // 2, inputs.margin, caches_experts)
        planned = plan.target.settings.slots
        if slots and planned < wanted and plan.fits():
            note(f"{spell('slots')} {slots} is cut to {planned}, to fit memory; a lower {spell('context')} makes room")
        elif slots and slots > planned == MAX_SLOTS:
            note(f"{spell('slots')} {slots} is cut to the limit of {MAX_SLOTS}")
        return with_expert_offload(plan, inputs), inputs

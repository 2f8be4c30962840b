"""Every rank but 0. It decides nothing: it does its part of each message, and passes the message on."""

from collections.abc import Callable
from dataclasses import replace

from pydantic import TypeAdapter

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.backend import Backend
from longdraft.runtime.backends.cpu import weight_folder
from longdraft.runtime.config.model_files import open_target
from longdraft.runtime.config.options import Frontend, LoadOptions, ModelSource, Placing
from longdraft.runtime.config.prepare import find_machine
from longdraft.runtime.engine.loaded_stage import LoadedStage
from longdraft.runtime.engine.model_runner import launch_in_order, load_stages, row_count
from longdraft.runtime.engine.open_backends import open_backends
from longdraft.runtime.engine.state_store import SavedTensor, StateStore
from longdraft.runtime.engine.step_guard import StepGuard
from longdraft.runtime.errors import RanksLost, describe
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Machine
from longdraft.runtime.planning.machines import share_of_host
from longdraft.runtime.planning.plan import ModelPlan, Plan
from longdraft.runtime.ranks.activations import card_senders, take_activations, with_activations
from longdraft.runtime.ranks.plain_data import machine_fields, read_plan, read_step
from longdraft.runtime.ranks.ring import Message, Ring, RingClosed
from longdraft.runtime.ranks.ring_store import SAVED_GROUPS

_COPIES: dict[str, Callable[..., None]] = {
    method.__name__: method
    for method in (StateStore.copy_page, StateStore.copy_slot, StateStore.save_snapshot, StateStore.restore_snapshot)
}

CheckCards = Callable[[Machine, Model, LoadOptions], Machine]  # leaves out the cards that fail their check


def _own_source(own: ModelSource, leaders: ModelSource) -> ModelSource:
    """A rank may have the model's files at other paths. What it does not name itself, it takes from rank 0."""
    if not (own.path or own.repo):
        return replace(leaders, token=own.token)
    return replace(own, overrides=leaders.overrides, rope=leaders.rope, adapters=own.adapters or leaders.adapters)


class Follower:
    def __init__(
        self, ring: Ring, options: LoadOptions, frontend: Frontend, release: str, check_cards: CheckCards
    ) -> None:
        self._ring = ring
        self._options = options
        self._frontend = frontend
        self._release = release
        self._check_cards = check_cards
        self._stages: list[LoadedStage] = []  # a rank with no layers only passes messages on
        self._backends: list[Backend] = []
        self._store = StateStore([])

    def run(self) -> None:
        """Return when rank 0 has finished. A failure here is reported to all the ranks, with this one's name."""
        handlers = {
            "hello": self._hello,
            "load": self._load,
            "describe": self._describe,
            "step": self._step,
            "read": self._read,
            "write": self._write,
        }
        while True:
            try:
                message = self._ring.receive()
            except RingClosed:
                return
            try:
                for name, *arguments in message.fields["copies"]:
                    _COPIES[name](self._store, *arguments)
                handlers[message.kind](message)
            except Exception as error:
                name = self._ring.name_of(self._ring.rank)
                if isinstance(error, BadInput) and message.kind == "hello":
                    named: Exception = BadInput(f"{name} is refused: {error}")
                else:
                    named = RanksLost(f"{name} failed: {describe(error)}")
                self._ring.fail(named)
                raise named from error

    def _hello(self, message: Message) -> None:
        if (theirs := message.fields["release"]) != self._release:
            raise BadInput(f"it runs {self._release}, and rank 0 runs {theirs}. Install the same on every host.")
        source = _own_source(self._options.source, TypeAdapter(ModelSource).validate_python(message.fields["source"]))
        if self._options.backend == "auto":
            self._options = replace(self._options, backend=message.fields["backend"])
        file = open_target(source, self._frontend)
        if file.identity != message.fields["identity"]:
            raise BadInput(f"its {file.path} is another model than rank 0's, or has other RoPE flags or adapters.")
        self._model = Model.read(file)
        machine = share_of_host(find_machine(self._options, self._frontend))
        machine = self._check_cards(
            machine, self._model, replace(self._options, placing=Placing(**message.fields["cache"]))
        )
        message.fields["stamps"].append(file.stamp)
        message.fields["machines"].append(machine_fields(machine.on_rank(self._ring.rank)))
        self._ring.send(message)

    def _load(self, message: Message) -> None:
        self._ring.send(message)
        self._stages, self._backends, self._store = [], [], StateStore([])  # this frees an earlier load
        whole = read_plan(message.fields, self._model)
        self._placed = placed = self._with_own_disk(whole.on_rank(self._ring.rank))
        backends = open_backends(Plan(placed), self._options.threads)
        card = backends[placed.stages[0].device].device if placed.stages else None
        self._ring.link_cards(card_senders(whole, self._ring.size), card)
        if not placed.stages:
            return
        self._stages = load_stages(placed, backends)
        self._backends = list(backends.values())
        if change := self._model.file.change_since_opened():
            raise BadInput(change)
        self._store = StateStore([stage.state for stage in self._stages])
        name, vocabulary = self._model.file.path.name, self._model.architecture.vocabulary
        self._guard = StepGuard(name, self._stages[0].backend, placed.settings, vocabulary)

    def _with_own_disk(self, placed: ModelPlan) -> ModelPlan:
        plan = Plan(placed).with_settings(map_limit=weight_folder.room(self._options.map_limit))
        if any(use.target.mapped for use in plan.uses) and not plan.can_map:
            folder = weight_folder.weight_folder()
            raise BadInput(f"its experts fit neither in memory nor in {folder}. See --mmap-limit.")
        return plan.target

    def _describe(self, message: Message) -> None:
        lookback = max((stage.lookback for stage in self._stages), default=0)
        sizes = {
            group: {name: tensor.entry_bytes for name, tensor in getattr(self._store, group).items()}
            for group in SAVED_GROUPS
        }
        message.fields["ranks"].append({"is recurrent": self._store.is_recurrent, "lookback": lookback} | sizes)
        self._ring.send(message)

    def _step(self, message: Message) -> None:
        if self._stages:
            step = read_step(message.fields["spans"])
            shape, count = self._guard.shape_of(step, self._placed.settings.shapes), row_count(step)
            if self._placed.stages[0].units.start:
                take_activations(message, self._stages[0], count)
            launch_in_order(self._model.file.path.name, self._stages, step, shape)
            for backend in self._backends:
                backend.check_weights()
            message = with_activations(message, self._stages[-1], count, self._ring.sends_from_card)
        self._ring.send(message)

    def _read(self, message: Message) -> None:
        if tensor := self._addressed(message):
            message = message._replace(data=tensor.read(message.fields["indices"]))
        self._ring.send(message)

    def _write(self, message: Message) -> None:
        if tensor := self._addressed(message):
            tensor.write(message.fields["indices"], message.data)
            message = message._replace(data=b"")
        self._ring.send(message)

    def _addressed(self, message: Message) -> SavedTensor | None:
        fields = message.fields
        if fields["rank"] != self._ring.rank:
            return None
        groups = {group: getattr(self._store, group) for group in SAVED_GROUPS}
        return groups[fields["group"]][fields["name"]]

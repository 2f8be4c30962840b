"""Turns the options on devices and memory into what the planner is asked for."""

from dataclasses import replace

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.cache_types import CACHE_TYPES, CacheType, CacheTypes, with_tail
from longdraft.runtime.backends.cpu import weight_folder
from longdraft.runtime.backends.sizes import round_up
from longdraft.runtime.config.expert_placement import hosted_layers
from longdraft.runtime.config.options import Frontend, LoadOptions, Placing
from longdraft.runtime.models.heads.draft_head import DraftHead
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.devices import Device, Machine
from longdraft.runtime.planning.limits import limits_mappings
from longdraft.runtime.planning.placement import PlacementInputs
from longdraft.runtime.planning.planner import CONTEXT_STEP, OffloadInputs, PlanInputs
from longdraft.runtime.planning.settings import USUAL_CHUNK, EngineSettings

_WIDEST_CHUNK = 4096  # that the plan chooses by itself


def longest_context(model: Model, options: LoadOptions) -> int:
    return round_up(options.context or model.architecture.shape.context, CONTEXT_STEP)


def make_plan_inputs(
    machine: Machine, target: Model, drafter: Model | None, options: LoadOptions, snapshots: int, frontend: Frontend
) -> PlanInputs:
    trained = target.architecture.shape.context
    if (options.context or 0) > trained:
        shown = f"{frontend.spell('context')} {options.context}"
        frontend.note(f"{shown} is longer than the {trained} tokens that the model was trained on")
    placement = _target_placement(machine, target, options, snapshots, frontend)
    request = PlanInputs(
        machine.cpu,
        placement,
        fit_context=options.fit_context if options.fit and options.context is None else None,
        margin=options.margin if options.fit else 0,
        may_leave_experts_on_disk=machine.cpu.backend == "cpu" and not limits_mappings(),
        offload=OffloadInputs(
            options.streams_experts, options.chunk_or(_WIDEST_CHUNK), options.expert_cache, options.margin
        ),
    )
    if drafter is None:
        return request
    own = _drafter_placement(machine, drafter, placement, options, _within(frontend, "draft.placing."))
    return replace(request, drafter=own, drafter_is_pinned=options.draft.placing.devices is not None)


def _within(frontend: Frontend, prefix: str) -> Frontend:
    return frontend._replace(spell=lambda name: frontend.spell(prefix + name))


def _target_placement(
    machine: Machine, target: Model, options: LoadOptions, snapshots: int, frontend: Frontend
) -> PlacementInputs:
    placing, own = options.placing, _within(frontend, "placing.")
    cache_types = cache_types_of(target, placing, own)
    settings = EngineSettings(
        longest_context(target, options),
        options.chunk_or(USUAL_CHUNK),
        options.graphs,
        cache_types,
        snapshots,
        least_streamed_rows=options.least_streamed_rows,
        map_limit=weight_folder.room(options.map_limit),
    )
    if machine.others:
        return _over_hosts(machine, PlacementInputs(target, settings), options, frontend)
    devices = machine.gpus if placing.devices is None else machine.named(own.spell("devices"), placing.devices)
    if options.main_device is not None:
        devices = _main_device(devices, options.main_device, frontend)
    if not devices and placing.layers not in ("auto", 0):
        frontend.note(f"{own.spell('layers')} has no effect without a device")
    hosted = hosted_layers(target, placing, own)
    if hosted and set(devices) <= {machine.cpu}:
        frontend.note("keeping experts on the CPU has no effect without a GPU")
    shares = _shares(options.shares, len(devices), frontend)
    return PlacementInputs(target, settings, devices, shares, _offloaded(target, placing, options.fit), hosted)


def _over_hosts(
    machine: Machine, request: PlacementInputs, options: LoadOptions, frontend: Frontend
) -> PlacementInputs:
    """Each rank offers its cards, or its CPU if it has none. The options list devices by rank, from rank 0 on."""
    placing, own, hosts = options.placing, _within(frontend, "placing."), (machine, *machine.others)
    cpus = tuple(host.cpu for host in hosts)
    if placing.devices is None:
        devices = tuple(device for host in hosts for device in host.gpus or [host.cpu])
    else:
        devices = machine.named(own.spell("devices"), placing.devices) or cpus
    if all(device.rank for device in devices):
        raise BadInput(f"{own.spell('devices')} names no device of rank 0, which must hold the output head.")
    if len(tritons := {device.triton: device.name for device in devices if device.triton}) > 1:
        found = " and ".join(f"{name} has Triton {version}" for version, name in tritons.items())
        raise BadInput(f"{found}, so the split would decide the text. Install the same Triton on every host.")
    offloaded = _offloaded(request.model, placing, options.fit)
    if options.main_device is not None or (offloaded is not None and offloaded < len(request.model.units)):
        advice = f"Choose devices with {own.spell('devices')}, and their shares with {frontend.spell('shares')}"
        raise BadInput(f"A model that is split over hosts takes no -sm none, and no {own.spell('layers')} N. {advice}.")
    shares = _shares(options.shares, len(devices), frontend)
    order = sorted(range(len(devices)), key=lambda index: devices[index].rank or len(hosts))  # rank 0 comes last
    return replace(
        request,
        devices=tuple(devices[index] for index in order),
        shares=tuple(shares[index] for index in order) if shares else (),
        offloaded=offloaded,
        hosted=hosted_layers(request.model, placing, own),
        cpus=cpus,
    )


def _drafter_placement(
    machine: Machine, drafter: Model, target: PlacementInputs, options: LoadOptions, frontend: Frontend
) -> PlacementInputs:
    placing, devices = options.draft.placing, tuple(device for device in target.devices if not device.rank)
    # A drafter cannot change the text, so it does without exact copies and the snapshots that they need.
    settings = replace(target.settings, cache_types=with_tail(cache_types_of(drafter, placing, frontend), 0))
    if not isinstance(drafter, DraftHead):  # a head's state is saved with the target's
        settings = replace(settings, snapshots=0)
    if placing.devices is not None:
        devices = machine.named(frontend.spell("devices"), placing.devices)
        if any(device.rank for device in devices):
            raise BadInput(f"{frontend.spell('devices')} names a device of another rank. A drafter runs on rank 0.")
        if isinstance(drafter, DraftHead) and len(devices) > 1:
            frontend.note(f"a draft head stays on one device, so it goes to {devices[0].name}")
            devices = devices[:1]
    offloaded, hosted = _offloaded(drafter, placing, options.fit), hosted_layers(drafter, placing, frontend)
    return PlacementInputs(drafter, settings, devices, offloaded=offloaded, hosted=hosted)


def cache_types_of(model: Model, placing: Placing, frontend: Frontend) -> CacheTypes:
    def checked(setting: str, name: str) -> CacheType:
        shown, kind = f"{frontend.spell(setting)} {name}", CACHE_TYPES.get(name.lower())
        if kind is None:
            raise BadInput(f"{shown} is not a cache type. Choose from: {', '.join(CACHE_TYPES)}.")
        if kind.is_coarser_than_f16 and (obstacle := model.architecture.cache_obstacle(kind)):
            raise BadInput(f"{shown} {obstacle}. Use f16.")
        return kind

    types = checked("key_type", placing.key_type), checked("value_type", placing.value_type)
    if placing.exact_tail is None:
        return types
    if not any(kind.quantized for kind in types):
        frontend.note(f"{frontend.spell('exact_tail')} has no effect without a quantized cache type")
        return types
    types = with_tail(types, placing.exact_tail)
    if placing.exact_tail and (obstacle := model.architecture.cache_obstacle(types[0])):
        raise BadInput(f"{frontend.spell('exact_tail')} {obstacle}. Leave it out.")
    return types


def _offloaded(model: Model, placing: Placing, fit: bool) -> int | None:
    if isinstance(placing.layers, int):
        return placing.layers
    return None if placing.layers == "auto" and fit else len(model.units)


def _main_device(devices: tuple[Device, ...], index: int, frontend: Frontend) -> tuple[Device, ...]:
    shown = frontend.spell("main_device")
    if devices and index >= len(devices):
        raise BadInput(f"{shown} {index} is out of range: the devices count from 0 to {len(devices) - 1}.")
    if index and not devices:
        frontend.note(f"{shown} has no effect without a device")
    return devices[index : index + 1]


def _shares(shares: tuple[float, ...], devices: int, frontend: Frontend) -> tuple[float, ...]:
    shown = frontend.spell("shares")
    if shares and devices < 2:
        frontend.note(f"{shown} has no effect with fewer than two devices")
        return ()
    if any(shares[devices:]):
        raise BadInput(f"{shown} has {len(shares)} shares for {devices} devices. See --list-devices.")
    return (*shares, *[0.0] * devices)[:devices] if any(shares) else ()

"""Turns the flags on devices and memory into what the planner is asked for."""

import os
import re
from dataclasses import replace

from cli.expert_flags import hosted_layers
from cli.flags import DeviceFlags, DraftFlags, MemoryFlags
from cli.messages import note
from cli.other_flags import OFF, ON
from gguf_loader.errors import BadInput
from runtime.backends.cache_types import CACHE_TYPES, CacheType
from runtime.backends.sizes import round_up
from runtime.execution.devices import Device, Machine, Probe, probe_here, this_machine
from runtime.execution.placement import PlacementRequest
from runtime.execution.planner import CONTEXT_STEP, PlanRequest
from runtime.execution.settings import EngineSettings
from runtime.models.draft_head import DraftHead
from runtime.models.model import Model


def find_machine(flags: DeviceFlags, draft: DraftFlags, probe: Probe = probe_here) -> Machine:
    everything = flags.devices is None or flags.list_devices
    return this_machine(flags.backend, note, None if everything else f"{flags.devices},{draft.draft_devices}", probe)


def longest_context(model: Model, flags: MemoryFlags) -> int:
    return round_up(flags.context or model.architecture.shape.context, CONTEXT_STEP)


def _cache_type(flag: str, name: str, model: Model) -> CacheType:
    if (kind := CACHE_TYPES.get(name.lower())) is None:
        raise BadInput(f"{flag} {name} is not a cache type. Choose from: {', '.join(CACHE_TYPES)}.")
    if kind.quantized and (obstacle := model.architecture.cache_obstacle()):
        raise BadInput(f"{flag} {name} {obstacle}. Use f16.")
    return kind


def _offloaded(flag: str, value: str, model: Model, fit: bool) -> int | None:
    if value in ("auto", "-1"):
        return None if fit else len(model.units)
    if value in ("all", "-2"):
        return len(model.units)
    if not re.fullmatch(r"[0-9]{1,9}", value):
        raise BadInput(f"{flag} must be a number of layers, auto or all, but it is {value!r}.")
    return int(value)


def _devices(machine: Machine, flags: DeviceFlags) -> tuple[Device, ...]:
    devices = machine.gpus if flags.devices is None else machine.named("-dev", flags.devices)
    if flags.split_mode not in ("layer", "none"):
        raise BadInput(f"-sm must be layer or none, but it is {flags.split_mode!r}.")
    if flags.split_mode == "layer" or not devices:
        if flags.main_gpu:
            note("-mg has no effect without -sm none and a device")
        return devices
    if flags.main_gpu >= len(devices):
        raise BadInput(f"-mg {flags.main_gpu} is out of range: the devices count from 0 to {len(devices) - 1}.")
    return (devices[flags.main_gpu],)


def _shares(text: str, devices: int) -> tuple[float, ...]:
    if not text:
        return ()
    parts = [part.strip() for part in re.split("[,/]", text)]
    if not all(re.fullmatch(r"[0-9]{1,9}\.?[0-9]*|\.[0-9]+", part) for part in parts):
        raise BadInput(f"--tensor-split must be numbers that are not negative, such as 3,1, but it is {text!r}.")
    shares = [*map(float, parts), *[0.0] * devices]
    if devices < 2:
        note("--tensor-split has no effect with fewer than two devices")
        return ()
    if any(shares[devices:]):
        raise BadInput(f"--tensor-split has {len(parts)} shares for {devices} devices. See --list-devices.")
    return tuple(shares[:devices]) if any(shares) else ()


def make_wishes(
    machine: Machine,
    target: Model,
    drafter: Model | None,
    flags: DeviceFlags,
    memory: MemoryFlags,
    draft: DraftFlags,
    snapshots: int = 0,
) -> PlanRequest:
    if memory.fit.lower() not in (*ON, *OFF):
        raise BadInput(f"-fit must be on or off, but it is {memory.fit!r}.")
    fit, trained = memory.fit.lower() in ON, target.architecture.shape.context
    if (memory.context or 0) > trained:
        note(f"-c {memory.context} is longer than the {trained} tokens that the model was trained on")
    settings = EngineSettings(
        longest_context(target, memory),
        min(memory.chunk, memory.batch or memory.chunk),
        graphs=not flags.disable_graphs and "GGML_CUDA_DISABLE_GRAPHS" not in os.environ,
        cache_types=(_cache_type("-ctk", memory.key_type, target), _cache_type("-ctv", memory.value_type, target)),
        snapshots=snapshots,
    )
    devices, offloaded = _devices(machine, flags), _offloaded("-ngl", flags.gpu_layers, target, fit)
    if not devices and flags.gpu_layers not in ("auto", "-1", "0"):
        note("-ngl has no effect without a device")
    hosted = hosted_layers(target, ("-cmoe", "-ncmoe", "-ot"), flags.cpu_moe, flags.n_cpu_moe, flags.tensor_places)
    if hosted and set(devices) <= {machine.cpu}:
        note("keeping experts on the CPU has no effect without a GPU")
    plan_request = PlanRequest(
        machine.cpu,
        PlacementRequest(target, settings, devices, _shares(flags.shares, len(devices)), offloaded, hosted),
        fit_context=memory.fit_context if fit and memory.context is None else None,
        margin=memory.margin << 20 if fit else 0,
    )
    if drafter is None:
        return plan_request
    types = _cache_type("-ctkd", draft.draft_key_type, drafter), _cache_type("-ctvd", draft.draft_value_type, drafter)
    own = devices if draft.draft_devices is None else machine.named("-devd", draft.draft_devices)
    if isinstance(drafter, DraftHead) and draft.draft_devices is not None and len(own) > 1:
        note(f"a draft head stays on one device, so it goes to {own[0].name}")
        own = own[:1]
    moved = draft.draft_cpu_moe, draft.draft_n_cpu_moe, draft.draft_tensor_places
    split = PlacementRequest(
        drafter,
        replace(settings, cache_types=types, snapshots=snapshots * isinstance(drafter, DraftHead)),
        own,
        offloaded=_offloaded("-ngld", draft.draft_gpu_layers, drafter, fit),
        hosted=hosted_layers(drafter, ("-cmoed", "-ncmoed", "-otd"), *moved),
    )
    return replace(plan_request, drafter=split, drafter_is_pinned=draft.draft_devices is not None)

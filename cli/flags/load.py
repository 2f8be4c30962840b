"""Translates the flags on files, drafts, memory and devices into `LoadOptions`."""

import csv
import math
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

import typer

from longdraft.cli.flags.groups import DeviceFlags, DraftFlags, MemoryFlags, ModelFlags
from longdraft.cli.flags.other_flags import OFF, ON
from longdraft.cli.terminal.messages import note
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.lora import Adapter
from longdraft.gguf_loader.progress import note_once
from longdraft.runtime.config.cache_choice import cache_choice
from longdraft.runtime.config.drafter_choice import KINDS, check_draft_options
from longdraft.runtime.config.names import COMMAND_LINE
from longdraft.runtime.config.options import (
    AUTO,
    NGRAM,
    DraftOptions,
    LoadOptions,
    ModelSource,
    Placing,
    RopeOptions,
)
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.planning.machines import this_machine
from longdraft.runtime.planning.plan_report import device_list

_PARSERS = {"int": int, "float": float, "str": str, "bool": {"true": True, "false": False}.__getitem__}


class EngineFlags(NamedTuple):
    source: ModelFlags
    draft: DraftFlags
    memory: MemoryFlags
    devices: DeviceFlags


def obey_list_devices(devices: DeviceFlags) -> None:
    if devices.list_devices:
        print(device_list(this_machine(devices.backend, note)))
        raise typer.Exit


def engine_for(flags: EngineFlags, recovers: bool, **options: Any) -> LLMEngine:
    obey_list_devices(flags.devices)
    return LLMEngine(load_options(flags), recovers, **options)


def load_options(flags: EngineFlags) -> LoadOptions:
    source, draft, memory, devices = flags
    if memory.fit.lower() not in (*ON, *OFF):
        raise BadInput(f"-fit must be on or off, but it is {memory.fit!r}.")
    placing = Placing(
        devices.devices,
        _layers("-ngl", devices.gpu_layers),
        devices.cpu_moe,
        devices.n_cpu_moe,
        _patterns("-ot", devices.tensor_places),
        *cache_choice(memory.key_type, memory.value_type, memory.cache_dtype, memory.exact_tail),
    )
    return LoadOptions(
        model_source(source),
        draft_options(draft),
        placing,
        backend=devices.backend,
        main_device=_main_device(devices),
        shares=_shares(devices.shares),
        threads=devices.threads if devices.threads > 0 else None,
        graphs=not devices.disable_graphs and "GGML_CUDA_DISABLE_GRAPHS" not in os.environ,
        context=memory.context,
        chunk=memory.chunk,
        chunk_limit=memory.batch,
        streams_experts=devices.op_offload,
        least_streamed_rows=_least_streamed_rows(),
        expert_cache=None if devices.expert_cache is None else devices.expert_cache << 20,
        fit=memory.fit.lower() in ON,
        margin=memory.margin << 20,
        fit_context=memory.fit_context,
        map_limit=_map_limit(memory),
        disk_cache=memory.disk_cache,
        disk_cache_limit=memory.disk_cache_limit << 30,
    )


def _least_streamed_rows() -> int | None:
    if not (text := os.environ.get("GGML_OP_OFFLOAD_MIN_BATCH")):
        return None
    if not re.fullmatch(r"[0-9]{1,9}", text):
        raise BadInput(f"GGML_OP_OFFLOAD_MIN_BATCH must be a number of tokens, but it is {text!r}.")
    return int(text)


def _map_limit(flags: MemoryFlags) -> int | None:
    if not flags.mmap:
        return 0
    return None if flags.mmap_limit is None else flags.mmap_limit << 30


def model_source(flags: ModelFlags) -> ModelSource:
    # A comma parts two overrides only if a key and its "=" follow. Otherwise it is part of a text value.
    texts = [text for listed in flags.overrides or () for text in re.split(r",(?=[^,=]+=)", listed)]
    overrides = dict(map(_override, texts))
    shards = tuple(Path(name) for name in flags.shards.split(",") if name)
    hub = flags.hf_repo, flags.hf_file, flags.hf_token, flags.offline
    return ModelSource(
        flags.model, shards, *hub, overrides, rope_options(flags), adapters(flags), tuple(flags.models_dirs or ())
    )


def adapters(flags: ModelFlags) -> tuple[Adapter, ...]:
    plain = (Adapter(Path(name)) for name in _listed("--lora", flags.lora))
    return *plain, *map(_scaled_adapter, _listed("--lora-scaled", flags.lora_scaled))


def _listed(flag: str, text: str) -> list[str]:
    """As in llama.cpp, an item in double quotes may hold commas."""
    try:
        return [item for item in next(csv.reader([text])) if item]
    except csv.Error as error:
        raise BadInput(f"{flag} takes a list with commas between its items, not {text!r:.80}.") from error


def _scaled_adapter(text: str) -> Adapter:
    name, _, number = text.rpartition(":")
    try:
        scale = float(number)
    except ValueError:
        scale = math.nan
    if not name or not math.isfinite(scale):
        raise BadInput(f"--lora-scaled takes FILE:SCALE, such as adapter.gguf:0.5, not {text!r}.")
    return Adapter(Path(name), scale)


def rope_options(flags: ModelFlags) -> RopeOptions:
    factor = _rope_number("--rope-scale", flags.rope_scale, unset=None)
    if frequency_scale := _rope_number("--rope-freq-scale", flags.rope_freq_scale, unset=0):
        factor = 1 / frequency_scale
    if flags.yarn_ext_factor not in (-1, 0, 1):
        raise BadInput(f"--yarn-ext-factor must be 0, 1 or -1, but it is {flags.yarn_ext_factor:g}.")
    return RopeOptions(
        scaling=flags.rope_scaling,
        factor=factor,
        base=_rope_number("--rope-freq-base", flags.rope_freq_base, unset=0),
        original_context=flags.yarn_orig_ctx or None,
        extrapolates=None if flags.yarn_ext_factor == -1 else flags.yarn_ext_factor == 1,
        attention_factor=_rope_number("--yarn-attn-factor", flags.yarn_attn_factor, unset=-1),
        beta_fast=_rope_number("--yarn-beta-fast", flags.yarn_beta_fast, unset=-1),
        beta_slow=_rope_number("--yarn-beta-slow", flags.yarn_beta_slow, unset=-1),
    )


def _rope_number(flag: str, value: float | None, unset: float | None) -> float | None:
    if value is None or value == unset:
        return None
    if not 1e-6 <= value <= 1e12:
        raise BadInput(f"{flag} must be a positive number from 1e-6 to 1e12, but it is {value:g}.")
    return value


def draft_options(flags: DraftFlags) -> DraftOptions:
    placing = Placing(
        flags.draft_devices,
        _layers("-ngld", flags.draft_gpu_layers),
        flags.draft_cpu_moe,
        flags.draft_n_cpu_moe,
        _patterns("-otd", flags.draft_tensor_places),
        flags.draft_key_type,
        flags.draft_value_type,
    )
    options = DraftOptions(
        _kinds(flags),
        flags.draft_model,
        flags.draft_repo,
        flags.longest,
        flags.shortest,
        flags.min_probability,
        flags.ngram_size,
        placing,
        flags.ngram_min,
    )
    check_draft_options(options, COMMAND_LINE)
    return options


def _kinds(flags: DraftFlags) -> tuple[str, ...]:
    if not flags.spec_types:
        return (AUTO,)
    named = {NGRAM} if flags.spec_default else set()
    for listed in flags.spec_types:
        names = {_our_kind(name.strip()) for name in listed.split(",")}
        if "none" not in names:
            named |= names
    return tuple(kind for kind in KINDS if kind in named)


def _our_kind(name: str) -> str:
    if name in ("ngram-map-k", "ngram-map-k4v", "ngram-mod", "ngram-cache"):
        note_once(f"--spec-type {name} uses the one n-gram drafter, {NGRAM}")
        return NGRAM
    name = f"draft-{name}" if f"draft-{name}" in KINDS else name
    if name not in ("none", *KINDS):
        raise BadInput(f"--spec-type {name!r} is not supported. Choose from: none, {', '.join(KINDS)}.")
    return name


def _override(text: str) -> tuple[str, Any]:
    key, _, typed = text.partition("=")
    kind, _, value = typed.partition(":")
    try:
        return key, _PARSERS[kind](value)  # type: ignore[operator]
    except (KeyError, ValueError) as error:
        raise BadInput(f"--override-kv has {text!r}. Write KEY=TYPE:VALUE, with int, float, bool or str.") from error


def _layers(flag: str, value: str) -> int | Literal["auto", "all"]:
    if value in ("auto", "-1"):
        return "auto"
    if value in ("all", "-2"):
        return "all"
    if not re.fullmatch(r"[0-9]{1,9}", value):
        raise BadInput(f"{flag} must be a number of layers, auto or all, but it is {value!r}.")
    return int(value)


def _patterns(flag: str, values: list[str] | None) -> tuple[str, ...]:
    patterns = []
    for listed in values or ():
        for override in re.split(r"(?<==CPU),", listed, flags=re.I):
            pattern, _, place = override.partition("=")
            if place.upper() != "CPU":
                advice = "tensors can be sent only to the CPU, as in exps=CPU. Use -ts for the rest"
                raise BadInput(f"{flag} {override}: {advice}.")
            patterns.append(pattern)
    return tuple(patterns)


def _main_device(flags: DeviceFlags) -> int | None:
    if flags.split_mode not in ("layer", "none"):
        raise BadInput(f"-sm must be layer or none, but it is {flags.split_mode!r}.")
    if flags.split_mode == "none":
        return flags.main_gpu
    if flags.main_gpu:
        note_once("-mg has no effect without -sm none and a device")
    return None


def _shares(text: str) -> tuple[float, ...]:
    parts = [part.strip() for part in re.split("[,/]", text)] if text else []
    if not all(re.fullmatch(r"[0-9]{1,9}\.?[0-9]*|\.[0-9]+", part) for part in parts):
        raise BadInput(f"--tensor-split must be numbers that are not negative, such as 3,1, but it is {text!r}.")
    return tuple(map(float, parts))

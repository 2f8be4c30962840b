"""Turns flags into the models of a server: the one that was named, or any of the library and the presets."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from longdraft.cli.commands.serve.flags import ServerFlags, VllmFlags, comma_list
from longdraft.cli.flags.config import Config, ConfigFlags
from longdraft.cli.flags.departures import departures
from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    MemoryFlags,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
    SlotFlags,
    StopFlags,
)
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.parsing import Typed
from longdraft.cli.flags.request import FlagRequests
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note
from longdraft.runtime.library.catalog import Catalog
from longdraft.runtime.llm_engine import TURN_SNAPSHOTS, Workload
from longdraft.runtime.requests.fields import names_for_errors
from longdraft.server.model_instance import PlannedModel

if TYPE_CHECKING:
    from longdraft.runtime.ranks.leader import Leader

# These belong to the model that was named, and not to the others.
_OF_ONE_MODEL = {"model", "hf_repo", "hf_file", "shards", "lora", "lora_scaled", "draft_model", "draft_repo", "preset"}
_VARIABLES_OF_ONE_MODEL = "MODEL", "HF_REPO", "HF_FILE", "SHARD", "SPEC_DRAFT_MODEL", "SPEC_DRAFT_HF_REPO"
_USUAL_SHARES = 4  # of --cache-ram, if --models-max sets no limit


@dataclass(frozen=True)
class ModelSettings:
    """The flags that decide how one model is served."""

    engine: EngineFlags
    slots: SlotFlags
    prompt: PromptFlags
    stop: StopFlags
    sampling: SamplingFlags
    server: ServerFlags
    typed: Typed

    @classmethod
    def of(cls, typed: Typed) -> "ModelSettings":
        group = typed.group
        given = EngineFlags(group(ModelFlags), group(DraftFlags), group(MemoryFlags), group(DeviceFlags))
        engine, slots = group(VllmFlags).applied(given, group(SlotFlags))
        return cls(engine, slots, group(PromptFlags), group(StopFlags), group(SamplingFlags), group(ServerFlags), typed)

    @property
    def names(self) -> list[str]:
        """They are empty if no model is named."""
        source = self.engine.source
        own = source.hf_repo or (source.model and source.model.name)
        return (comma_list(self.server.alias) or [own]) if own else []

    def planned(
        self, ranks: "Leader | None" = None, name: str | None = None, free_memory: Mapping[str, int] | None = None
    ) -> PlannedModel:
        """`name` and `free_memory` are given if the server has several models. Those share --cache-ram."""
        engine = engine_for(self.engine, recovers=True, ranks=ranks)
        try:
            requests = FlagRequests(engine, self.prompt)
            defaults = requests.options(self.stop, self.sampling)
            requests.builder.build_raw([0], defaults, names_for_errors())  # this refuses bad flags before any request
            engine.departures = departures(engine, requests.sampling(self.sampling, self.stop), self.prompt, self.typed)
            cache = self.server.cache_ram
            if name and cache > 0:
                cache //= self.server.models_max or _USUAL_SHARES
            workload = Workload(snapshots=TURN_SNAPSHOTS, slots=self.slots.wanted, cache_mebibytes=cache)
            engine.plan_memory(replace(workload, on_disk="replies", free_memory=free_memory), defaults.seed)
        except BaseException:
            engine.executor.close()
            raise
        names = comma_list(self.server.alias) or [self.engine.source.hf_repo or engine.target.file.path.name]
        return PlannedModel(engine, [name] if name else names, requests.builder, defaults)


class FlagLibrary:
    """A model is served as if the command line had named it with -m or --preset. Nothing is downloaded."""

    def __init__(self, given: ModelSettings) -> None:
        self._given = given
        self.default = given.names[0].removesuffix(".gguf") if given.names else None
        self._presets = [] if given.typed.group(ConfigFlags).no_config else _servable_presets(given.server)
        self._folders = given.engine.source.models_dirs or ()
        for name in _VARIABLES_OF_ONE_MODEL:  # A variable would beat a preset.
            os.environ.pop(f"LLAMA_ARG_{name}", None)

    def names(self) -> list[str]:
        entries = (entry.name for entry in Catalog(self._folders).models() if not entry.facts.problem)
        return list(dict.fromkeys([*filter(None, [self.default]), *self._presets, *entries]))

    def find(self, name: str) -> str | None:
        wanted = name.casefold()
        if wanted in map(str.casefold, self._given.names):
            return self.default
        if own := next((x for x in (self.default, *self._presets) if x and x.casefold() == wanted), None):
            return own
        with suppress(BadInput):  # The name is ambiguous, so the client gets the list.
            entry = Catalog(self._folders).find(name)
            return entry.name if entry and entry.facts.role == "model" else None
        return None

    def plan(self, name: str, free_memory: Mapping[str, int]) -> PlannedModel:
        settings = self._given
        if name != self.default:
            words = ["--preset", name] if name in self._presets else ["-m", self._path_or_name(name)]
            settings = ModelSettings.of(settings.typed.read_again(without=_OF_ONE_MODEL, more=words))
        source = replace(settings.engine.source, offline=True)
        return replace(settings, engine=settings.engine._replace(source=source)).planned(None, name, free_memory)

    def _path_or_name(self, name: str) -> str:
        """A name also brings the model's sidecar. But -m would take it for a path if it looks like one."""
        if not (os.path.lexists(name) or Path(name).suffix == ".gguf" or name.startswith("-")):
            return name
        if entry := Catalog(self._folders).find(name):
            return str(entry.path.absolute())
        raise BadInput("its file is gone.")


def _servable_presets(server: ServerFlags) -> list[str]:
    """API keys belong to the whole server. So a server without any must not offer a preset that asks for one."""
    config, servable = Config(), []
    for name in config.presets_with_a_model():
        if config.preset(name).only(("api-key", "api-key-file")).table and not server.keys():
            note(f"the preset {name} is not offered, since it sets an API key and the server has none")
        else:
            servable.append(name)
    return servable

"""Puts the server's parts together."""

import asyncio
import socket
from dataclasses import dataclass
from pathlib import Path

from longdraft.server.access import Access, names_of_this_machine
from longdraft.server.listening import is_local, listen, raise_open_file_limit
from longdraft.server.metrics import Metrics
from longdraft.server.model_instance import InstanceSettings, PlannedModel
from longdraft.server.model_pool import Library, ManyModels, ModelPool, OneModel
from longdraft.server.routes import make_app


@dataclass(frozen=True)
class ServerSettings:
    host: str
    keys: list[str]
    origins: list[str]
    allowed_hosts: list[str]
    max_queue: int
    ping_seconds: float | None
    lists_slots: bool
    save_folder: Path | None  # for requests that fail, or are open when the server stops
    models_max: int  # that are loaded at once. 0 has no limit.
    idle_seconds: float | None  # after which a model is unloaded


def run_server(models: PlannedModel | Library, settings: ServerSettings, listener: socket.socket) -> None:
    each = InstanceSettings(settings.max_queue, settings.ping_seconds, settings.save_folder, Metrics())
    pool: ModelPool
    if isinstance(models, PlannedModel):
        pool = OneModel(models, each, settings.idle_seconds)
    else:
        pool = ManyModels(models, settings.models_max, each, settings.idle_seconds)
    app = _access(settings, is_local(listener)).guarding(make_app(pool, settings.lists_slots))
    raise_open_file_limit()
    asyncio.run(listen(app, listener, pool))


def _access(settings: ServerSettings, is_on_loopback: bool) -> Access:
    """The Host check stops DNS rebinding. Beyond loopback a key does that too, so clients may then use any name."""
    keys, hosts = settings.keys, settings.allowed_hosts
    origins = [origin.removesuffix("/") for origin in settings.origins]
    if "*" in hosts or (keys and not hosts and not is_on_loopback):
        return Access(keys, origins, None)
    hosts = [*hosts, settings.host.lower()]
    if is_on_loopback:
        return Access(keys, origins, hosts)
    return Access(keys, origins, [*hosts, *names_of_this_machine()], admits_addresses=True)

"""From the flags to a driver whose replicas are starting."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from longdraft.cli.commands.batch.flags import LOCAL, RayFlags
from longdraft.cli.flags.groups import DeviceFlags
from longdraft.cli.process import on_ctrl_c
from longdraft.cli.terminal.messages import note
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.batch.ray.connection import connected, live_nodes
from longdraft.runtime.batch.ray.replica import Assignment
from longdraft.runtime.batch.ray.sizing import replica_size

if TYPE_CHECKING:
    from longdraft.runtime.batch.ray.driver import Driver


def _may_use_gpus(devices: DeviceFlags) -> bool:
    return devices.backend in ("auto", "cuda") and (devices.devices or "").strip().lower() not in ("none", "cpu")


@contextmanager
def started(flags: RayFlags, assignment: Assignment, most_replicas: int | None) -> Iterator["Driver"]:
    """A batch with few items has use for only `most_replicas`."""
    assert flags.ray_address
    with connected(flags.ray_address):
        from longdraft.runtime.batch.ray.driver import Driver  # it imports Ray

        nodes, devices = live_nodes(), assignment.flags.devices
        gpus = flags.replica_gpus
        if gpus is None:
            gpus = int(_may_use_gpus(devices) and any(node.gpus for node in nodes))
        size = replica_size(nodes, flags.replicas, devices.threads if devices.threads > 0 else None, gpus)
        room = size.room_on(nodes)
        waits_for_nodes = bool(flags.replicas) and flags.ray_address != LOCAL
        if not room and not waits_for_nodes:
            raise BadInput(f"No node of Ray has room for a replica of {size}. Lower -t or --replica-gpus.")
        count = flags.replicas or room
        if count > room:
            note(f"Ray has room for {room} of the {count} replicas, at {size} each")
        count = min(count if waits_for_nodes else min(count, room), most_replicas or count)
        if not gpus and devices.backend == "auto":  # Ray may show a replica the cards that it has given to others
            on_cpu = assignment.flags._replace(devices=replace(devices, backend="cpu"))
            assignment = replace(assignment, flags=on_cpu)
        driver = Driver(assignment, size, count, waits_for_nodes, flags.allows_mixing)
        with on_ctrl_c(driver.interrupt):
            yield driver

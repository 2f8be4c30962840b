"""Joins a cluster, sizes its replicas, and starts their driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note
from longdraft.runtime.batch.ray.connection import LOCAL, connected, live_nodes
from longdraft.runtime.batch.ray.replica import Assignment
from longdraft.runtime.batch.ray.sizing import replica_size
from longdraft.runtime.config.options import LoadOptions

if TYPE_CHECKING:
    from longdraft.runtime.batch.ray.driver import Driver


class Cluster(NamedTuple):
    address: str
    replicas: int | None
    replica_gpus: int | None
    allows_mixing: bool  # of replicas whose text can differ


def _may_use_gpus(options: LoadOptions) -> bool:
    return options.backend in ("auto", "cuda") and (options.placing.devices or "").strip().lower() not in (
        "none",
        "cpu",
    )


@contextmanager
def started(cluster: Cluster, assignment: Assignment, most_replicas: int | None) -> Iterator["Driver"]:
    """A batch with few items has use for only `most_replicas`."""
    with connected(cluster.address):
        from longdraft.runtime.batch.ray.driver import Driver  # it imports Ray

        nodes, options = live_nodes(), assignment.options
        gpus = cluster.replica_gpus
        if gpus is None:
            gpus = int(_may_use_gpus(options) and any(node.gpus for node in nodes))
        size = replica_size(nodes, cluster.replicas, options.threads, gpus)
        room = size.room_on(nodes)
        waits_for_nodes = bool(cluster.replicas) and cluster.address != LOCAL
        if not room and not waits_for_nodes:
            raise BadInput(f"No node of Ray has room for a replica of {size}. Lower -t or --replica-gpus.")
        count = cluster.replicas or room
        if count > room:
            note(f"Ray has room for {room} of the {count} replicas, at {size} each")
        count = min(count if waits_for_nodes else min(count, room), most_replicas or count)
        if not gpus and options.backend == "auto":  # Ray may show a replica the cards that it has given to others
            assignment = replace(assignment, options=replace(options, backend="cpu"))
        yield Driver(assignment, size, count, waits_for_nodes, cluster.allows_mixing)

"""How many replicas to ask Ray for, and the cores and GPUs of each."""

from typing import NamedTuple


class Node(NamedTuple):
    cores: int
    gpus: int


class ReplicaSize(NamedTuple):
    cores: int
    gpus: int

    def __str__(self) -> str:
        cores = f"{self.cores} cores" if self.cores > 1 else "1 core"
        return cores + {0: "", 1: " and 1 GPU"}.get(self.gpus, f" and {self.gpus} GPUs")

    def room_on(self, nodes: list[Node]) -> int:
        """How many such replicas the nodes hold."""
        if not self.gpus:
            return sum(node.cores // self.cores for node in nodes)
        return sum(min(node.cores // self.cores, node.gpus // self.gpus) for node in nodes)


def replica_size(nodes: list[Node], count: int | None, cores: int | None, gpus: int) -> ReplicaSize:
    """Unless `cores` is given, the replicas share the cores equally."""
    if cores:
        return ReplicaSize(cores, gpus)
    if not (count or gpus):  # one replica for each node, if the nodes are alike
        return ReplicaSize(min((node.cores for node in nodes), default=1), 0)
    count = count or ReplicaSize(1, gpus).room_on(nodes)
    most_cores = max((node.cores for node in nodes), default=1)
    sizes = (ReplicaSize(each, gpus) for each in range(most_cores, 0, -1))
    return next((size for size in sizes if size.room_on(nodes) >= max(count, 1)), ReplicaSize(1, gpus))

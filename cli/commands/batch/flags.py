"""The flags of a batch on Ray. This module does not import Ray."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated

from longdraft.cli.flags.fields import flag
from longdraft.cli.terminal.messages import note
from longdraft.gguf_loader.errors import BadInput


@dataclass(frozen=True)
class RayFlags:
    ray_address: Annotated[
        str | None,
        flag(
            "--ray",
            "Run on Ray: local starts a private instance, auto joins the running one.",
            value="local|auto|ADDRESS",
        ),
    ] = None
    replicas: Annotated[
        int | None,
        flag("--replicas", "Copies of the model on Ray. Default: one for each GPU or node.", min=1, max=4096),
    ] = None
    replica_gpus: Annotated[
        int | None,
        flag("--replica-gpus", "GPUs for each replica. Default: 1, or 0 if the cluster has none.", min=0, max=64),
    ] = None
    allows_mixing: Annotated[
        bool, flag("--allow-mixed-replicas", "Accept replicas whose kinds of device give different text.")
    ] = False

    def check(self) -> None:
        if self.ray_address is None:
            if self.replicas or self.replica_gpus is not None:
                note("--replicas and --replica-gpus have no effect without --ray")
            if self.allows_mixing:
                note("--allow-mixed-replicas has no effect without --ray")
        elif not self.ray_address.strip():
            raise BadInput("--ray is empty. Write local, auto, or a cluster's address such as 10.0.0.1:6379.")
        elif not find_spec("ray"):
            raise BadInput("--ray needs Ray. Install longdraft[ray]: in a clone of longdraft, run pip install '.[ray]'")

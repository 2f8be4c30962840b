"""Captures a list of layers at one shape: a graph for each run of them on one device, joined by copies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from longdraft.runtime.backends.backend import Backend, Step
from longdraft.runtime.backends.ops import Batch, Ops
from longdraft.runtime.engine.adapted_ops import AdaptedOps
from longdraft.runtime.models.loading import Layer, OffloadedLayer, PlacedLayer

Watch = Callable[[Ops], Ops]  # wraps the ops, to see each call that is not replayed from a graph


class Program:
    """The batches are empty until the first launch, so preparing it changes no state."""

    def __init__(
        self, parts: Sequence[PlacedLayer], backend: Backend, batch: Batch, graphs: bool, watch: Watch | None = None
    ) -> None:
        self._graphs, self._watch = graphs, watch or (lambda ops: ops)
        self._actions: list[Callable[[int], object]] = []
        # A graph holds only addresses. These functions hold the layers, and so every tensor that the graphs read.
        self._captured_steps: list[Step] = []
        layers: list[Layer] = []
        for part in parts:
            if isinstance(part, OffloadedLayer):
                self._add_offloaded(layers, part, backend, batch)
                layers = []
            else:
                layers.append(part)
        if layers:
            self._add_layers(layers, backend, batch)

    @property
    def captures(self) -> int:
        return len(self._captured_steps)

    def __call__(self, rows: int) -> None:
        for action in self._actions:
            action(rows)

    def _add_layers(self, layers: list[Layer], backend: Backend, batch: Batch) -> None:
        ops = self._watch(AdaptedOps(backend.ops, backend.device))

        def step() -> None:
            for layer in layers:
                layer(ops, batch)

        if self._graphs and backend.captures:
            replay = backend.capture(step)
            self._captured_steps.append(step)
        else:
            step()
            replay = step
        self._actions.append(lambda _: replay())

    def _add_offloaded(
        self, layers_before: list[Layer], offloaded: OffloadedLayer, backend: Backend, batch: Batch
    ) -> None:
        transfer = backend.transfer(offloaded.sent, offloaded.backend)
        host_batch = replace(offloaded.batch, shape=batch.shape)
        self._add_layers([*layers_before, lambda _, batch: transfer.record(batch)], backend, batch)
        self._actions.append(partial(transfer.send, batch, host_batch))
        self._add_layers([offloaded.layer], offloaded.backend, host_batch)
        self._actions.append(transfer.bring_back)

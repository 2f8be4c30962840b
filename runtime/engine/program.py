"""Captures a list of layers at one shape: a graph for each run of them on one device, joined by copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from longdraft.runtime.backends.backend import Backend, Step
from longdraft.runtime.backends.ops import Batch, Ops
from longdraft.runtime.engine.adapted_ops import AdaptedOps
from longdraft.runtime.models.loading import Layer, OffloadedLayer, PlacedLayer

if TYPE_CHECKING:
    from longdraft.runtime.backends.cuda.expert_offload import ExpertOffload

Watch = Callable[[Ops], Ops]  # wraps the ops, to see each call that is not replayed from a graph


class Program:
    """The batches are empty until the first launch, so preparing it changes no state."""

    def __init__(
        self,
        parts: Sequence[PlacedLayer],
        backend: Backend,
        batch: Batch,
        graphs: bool,
        watch: Watch | None = None,
        offload: ExpertOffload | None = None,
    ) -> None:
        self._backend, self._batch, self._offload = backend, batch, offload
        self._graphs, self._watch = graphs, watch or (lambda ops: ops)
        self._actions: list[Callable[[int], object]] = []
        # A graph holds only addresses. These functions hold the layers, and so every tensor that the graphs read.
        self._captured_steps: list[Step] = []
        layers: list[Layer] = []
        for part in parts:
            if isinstance(part, OffloadedLayer):
                layers = self._add_offloaded(layers, part)
            else:
                layers.append(part)
        if layers:
            self._add_layers(layers)

    @property
    def captures(self) -> int:
        return len(self._captured_steps)

    def __call__(self, rows: int) -> None:
        for action in self._actions:
            action(rows)

    def _capture(self, layers: list[Layer], backend: Backend, batch: Batch) -> Step:
        ops = self._watch(AdaptedOps(backend.ops, backend.device))

        def step() -> None:
            for layer in layers:
                layer(ops, batch)

        if self._graphs and backend.captures:
            self._captured_steps.append(step)
            return backend.capture(step)
        step()
        return step

    def _add_layers(self, layers: list[Layer]) -> None:
        replay = self._capture(layers, self._backend, self._batch)
        self._actions.append(lambda _: replay())

    def _add_offloaded(self, layers_before: list[Layer], offloaded: OffloadedLayer) -> list[Layer]:
        """Return the layers that the next graph must start with."""
        batch, offload, index = self._batch, self._offload, offloaded.offload_index
        transfer = self._backend.transfer(offloaded.sent, offloaded.backend)
        host_batch = replace(offloaded.batch, shape=batch.shape)
        self._add_layers([*layers_before, lambda _, batch: transfer.record(batch)])
        all_experts = self._capture([offloaded.layer], offloaded.backend, host_batch)

        def on_host(rows: int) -> None:
            transfer.start(rows)
            transfer.send(batch, host_batch, rows)
            all_experts()
            transfer.bring_back(rows)

        if offload is None or index is None:
            self._actions.append(on_host)
        elif batch.shape.is_decode and offload.cache.choice.slots:
            hits = self._capture([lambda _, batch: offload.multiply_hits(index, batch)], self._backend, batch)
            misses = self._capture(
                [lambda _, batch: offload.multiply_misses(index, batch)], offloaded.backend, host_batch
            )

            def on_both(rows: int) -> None:
                transfer.start(rows)
                hits()
                transfer.send(batch, host_batch, rows)
                if offload.skip_hits(index, rows):
                    misses()
                    offload.send_misses(index, batch.width, rows)

            self._actions.append(on_both)
            return [lambda _, batch: offload.combine(index, batch)]
        elif offload.streams and not batch.shape.is_decode:

            def on_the_faster(rows: int) -> None:
                if rows >= offload.least_streamed_rows:
                    offload.stream(index, batch)
                else:
                    on_host(rows)

            self._actions.append(on_the_faster)
        else:
            self._actions.append(on_host)
        return []

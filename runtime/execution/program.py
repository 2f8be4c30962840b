"""Captures a list of layers at one width: a graph for each run of them on one device, joined by copies."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from torch import Tensor

from runtime.backends.backend import Backend
from runtime.backends.ops import Ops, Span
from runtime.execution.guards import GuardedOps
from runtime.models.loading import Detour, Layer, Part

Watch = Callable[[Ops], Ops]  # wraps the ops, to see each call that is not replayed from a graph


def copy_rows(source: Tensor, target: Tensor, count: int) -> None:
    """torch orders this after the work queued on both devices."""
    target[:count].copy_(source[:count])


class Program:
    """The spans are empty until the first launch, so preparing it changes no state."""

    def __init__(
        self, parts: Sequence[Part], backend: Backend, span: Span, graphs: bool, watch: Watch | None = None
    ) -> None:
        self.captures, self._graphs, self._watch = 0, graphs, watch or (lambda ops: ops)
        self._actions: list[Callable[[int], object]] = []
        for _, run in groupby(parts, lambda part: isinstance(part, Detour) and id(part)):
            layers = []
            for part in run:
                if isinstance(part, Detour):
                    self._add_detour(part, span)
                else:
                    layers.append(part)
            if layers:
                self._add_layers(layers, backend, span)

    def __call__(self, rows: int) -> None:
        for action in self._actions:
            action(rows)

    def _add_layers(self, layers: list[Layer], backend: Backend, span: Span) -> None:
        ops, capture = self._watch(GuardedOps(backend.ops, backend.device)), self._graphs and backend.captures

        def step() -> None:
            for layer in layers:
                layer(ops, span)

        if not capture:
            step()
        replay = backend.capture(step) if capture else step
        self._actions.append(lambda _: replay())
        self.captures += capture

    def _add_detour(self, detour: Detour, span: Span) -> None:
        self._actions.append(lambda _: detour.span.copy_(span.state))
        self._actions += [partial(copy_rows, here, there) for here, there in detour.sent]
        self._add_layers([detour.layer], detour.backend, Span(detour.span, span.width))
        self._actions.append(partial(copy_rows, detour.sent[-1][1], detour.sent[-1][0]))

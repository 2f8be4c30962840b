"""One stage of a model, loaded: its weights, caches and buffers, and its share of each captured step."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from runtime.backends.backend import Backend, Step
from runtime.backends.ops import Span
from runtime.backends.sampling_rule import SETTINGS_WORDS
from runtime.backends.sizes import MAX_SCORED_ROWS
from runtime.execution.footprint import EngineSettings
from runtime.execution.guards import GuardedOps
from runtime.models.layers import Buffers
from runtime.models.llama import Llama
from runtime.models.loading import Loader


class Rows(NamedTuple):
    """What one step feeds."""

    position: int
    ids: Sequence[int]
    scored: int  # how many of the last rows get a pick

    @property
    def end(self) -> int:
        return self.position + len(self.ids)


class Scorer:
    """The output head and the sampler, which end the last segment."""

    def __init__(self, wiring: Llama, loader: Loader, backend: Backend) -> None:
        self.head = wiring.head(loader)
        self.rows = backend.rows(MAX_SCORED_ROWS, wiring.shape.width)
        self.logits = backend.rows(MAX_SCORED_ROWS, wiring.vocabulary)
        self.sampling, self.picks = backend.mailbox(SETTINGS_WORDS), backend.mailbox(MAX_SCORED_ROWS, 2)


class Segment:
    def __init__(self, wiring: Llama, units: range, loader: Loader, backend: Backend, settings: EngineSettings) -> None:
        shape, layers = wiring.shape, [i for i in units if i < wiring.shape.layers]
        self.backend, self._ops = backend, GuardedOps(backend.ops, backend.device)
        self._embedding = wiring.embedding(loader) if 0 in units else None
        self._blocks = [wiring.block(loader, i) for i in layers]
        self.scorer = Scorer(wiring, loader, backend) if shape.layers in units else None
        sizes = shape.kv_heads, shape.head_size, settings.context
        self.caches = [backend.new_cache(f"blk.{i}", *sizes, settings.cache_types) for i in layers]
        self._turns, self._magnitude = backend.constant(wiring.rope.turns), wiring.rope.magnitude
        self._buffers = Buffers(backend, shape, settings.widths[-1])
        self._tokens, self._spans = backend.mailbox(settings.context), backend.mailbox(2, 4)
        self._steps: dict[int, Step] = {}

    def prepare(self, width: int, capture: bool) -> None:
        """Compile the step. The spans are empty until the first launch, so running it changes no state."""
        step = functools.partial(self._forward, width)
        if not capture:
            step()
        self._steps[width] = self.backend.capture(step) if capture else step

    def take_over(self, previous: "Segment", rows: Rows) -> None:
        """Copy the residual. torch orders this after the work queued on both devices."""
        self._buffers.residual[: len(rows.ids)].copy_(previous._buffers.residual[: len(rows.ids)])

    def launch(self, rows: Rows, width: int) -> None:
        if self._embedding or self.scorer:
            self._tokens.host[rows.position : rows.end] = rows.ids
            self._tokens.send(rows.position, rows.end)
        self._spans.host[:, :2] = (rows.position, len(rows.ids)), (rows.end - rows.scored, rows.scored)
        self._spans.send()
        self._steps[width]()

    def _forward(self, width: int) -> None:
        ops, tokens, buffers = self._ops, self._tokens.tensor, self._buffers
        fed, scored = Span(self._spans.tensor[0, :2], width), Span(self._spans.tensor[1, :2], MAX_SCORED_ROWS)
        if self._embedding:
            ops.embed(fed, tokens, self._embedding, buffers.residual)
        ops.rotation(fed, self._turns, self._magnitude, buffers.rotation)
        for block, cache in zip(self._blocks, self.caches, strict=True):
            block(ops, fed, buffers, cache)
        if scorer := self.scorer:
            ops.take_rows(scored, fed, buffers.residual, scorer.rows)
            scorer.head(ops, scored, scorer.rows, scorer.logits)
            ops.sample(scored, scorer.logits, tokens, scorer.sampling.tensor, scorer.picks.tensor)

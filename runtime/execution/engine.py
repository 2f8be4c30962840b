"""An engine owns a model's weights, its caches and its captured steps."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from runtime.backends.cache_types import CACHE_TYPES

from gguf_loader.model_file import ModelFile
from runtime.backends.backend import Backend
from runtime.backends.compile_progress import showing_compilation
from runtime.backends.ops import Span
from runtime.backends.sampling_rule import NOT_FINITE, SETTINGS, SETTINGS_WORDS
from runtime.errors import RunFailure
from runtime.execution.guards import GuardedOps, GuardError
from runtime.models.layers import Buffers
from runtime.models.registry import load_model

MAX_SCORED_ROWS = 16  # the last token and up to 15 drafts


@dataclass(frozen=True)
class EngineSettings:
    context: int
    chunk: int = 512  # rows of a prompt in one step
    graphs: bool = True
    cache_types: tuple = (CACHE_TYPES["f16"],) * 2


class Pick(NamedTuple):
    token: int
    probability: float


class Engine:
    """Runs steps. Everything is allocated, compiled and captured here in the constructor, and never again."""

    def __init__(self, file: ModelFile, backend: Backend, settings: EngineSettings) -> None:
        self.name, self.backend, self.settings, self.context = file.path.name, backend, settings, settings.context
        self.chunk = min(settings.chunk, settings.context)
        self._model = model = load_model(file, backend)
        self.vocabulary = model.vocabulary
        self._ops = GuardedOps(backend.ops, backend.device)

        # Rows past the live count cost next to nothing, so two widths serve every step.
        widths = sorted({MAX_SCORED_ROWS, max(self.chunk, MAX_SCORED_ROWS)})
        shape = model.shape
        self.caches = [
            backend.new_cache(f"blk.{i}", shape.kv_heads, shape.head_size, self.context, settings.cache_types)
            for i in range(shape.layers)
        ]
        self._buffers = Buffers(backend, shape, widths[-1])
        self._scored_rows = backend.rows(MAX_SCORED_ROWS, shape.width)
        self.logits = backend.rows(MAX_SCORED_ROWS, self.vocabulary)
        self._tokens, self._spans = backend.mailbox(self.context), backend.mailbox(2, 4)
        self._sampling, self._picks = backend.mailbox(SETTINGS_WORDS), backend.mailbox(MAX_SCORED_ROWS, 2)

        # The spans are empty until the first step, so a back end that runs a step to capture it changes no state.
        self.captures = self.replays = 0
        self._steps = {}
        with showing_compilation():
            for width in widths:
                step = functools.partial(self._forward, width)
                if settings.graphs and backend.captures:
                    self._steps[width] = backend.capture(step)
                    self.captures += 1
                else:
                    step()
                    self._steps[width] = step

    def set_sampling(self, settings: np.void) -> None:
        self._sampling.host.view(SETTINGS)[0] = settings
        self._sampling.send()

    def step(self, position: int, ids: Sequence[int], scored: int) -> list[Pick]:
        """Feed `ids` from `position` on, and pick the token that follows each of the last `scored` of them.

        The picks stop short of a row whose logits are not finite. That is a fault only if it is the first: a later
        row follows a draft that may be rejected.
        """
        end = position + len(ids)
        width = self._guard(position, ids, scored)
        self._tokens.host[position:end] = ids
        self._tokens.send(position, end)
        self._spans.host[:, :2] = (position, len(ids)), (end - scored, scored)
        self._spans.send()
        try:
            self._steps[width]()
            self._picks.receive()
        except (RunFailure, RuntimeError) as error:
            raise RunFailure(f"{self._place(position)} failed with {len(ids)} rows: {error}") from error
        self.replays += bool(self.captures)
        tokens, probabilities = self._picks.host[:scored, 0].tolist(), self._picks.host.view(np.float32)[:, 1].tolist()
        if NOT_FINITE in tokens:
            tokens = tokens[: tokens.index(NOT_FINITE)]
            if not tokens:
                got = "NaN or infinity. The file may be damaged: download it again"
                raise GuardError(f"sample (output), {self._place(end - scored)}", "logits", "that are finite", got)
        return list(map(Pick, tokens, probabilities))

    def _guard(self, position: int, ids: Sequence[int], scored: int) -> int:
        """Return the captured width that holds the step."""
        rows, widest = len(ids), max(self._steps)
        if not 0 < rows <= widest:
            raise GuardError(self._place(position), "a captured width, from 1 to", widest, rows)
        if not 0 <= scored <= min(rows, MAX_SCORED_ROWS):
            raise GuardError(self._place(position), "scored rows up to", min(rows, MAX_SCORED_ROWS), scored)
        if not 0 <= position <= self.context - rows:
            raise GuardError(
                self._place(position), "rows within a cache of", self.context, f"rows up to {position + rows}"
            )
        if min(ids) < 0 or max(ids) >= self.vocabulary:
            stray = next(token for token in ids if not 0 <= token < self.vocabulary)
            raise GuardError(self._place(position), "token ids from 0 to", self.vocabulary - 1, stray)
        return MAX_SCORED_ROWS if rows <= MAX_SCORED_ROWS else widest

    def _place(self, position: int) -> str:
        return f"the step of {self.name} at position {position} on {self.backend.device}"

    def _forward(self, width: int) -> None:
        ops, tokens = self._ops, self._tokens.tensor
        fed, scored = Span(self._spans.tensor[0, :2], width), Span(self._spans.tensor[1, :2], MAX_SCORED_ROWS)
        self._model.body(ops, fed, tokens, self._buffers, self.caches)
        ops.take_rows(scored, fed, self._buffers.residual, self._scored_rows)
        self._model.head(ops, scored, self._scored_rows, self.logits)
        ops.sample(scored, self.logits, tokens, self._sampling.tensor, self._picks.tensor)

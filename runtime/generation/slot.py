"""A slot is one running request: its generation, the sequence that holds its caches, and its drafter."""

import time
from collections.abc import Callable, Generator
from dataclasses import replace

from runtime.backends.backend import StepAborted
from runtime.backends.sizes import MAX_SCORED_ROWS
from runtime.drafters.drafter import Drafter
from runtime.execution.engine import Pick
from runtime.execution.sequence import Sequence
from runtime.generation.events import Event, PromptProgress, Token
from runtime.generation.generation import Generation
from runtime.generation.logprobs import logprobs_of
from runtime.request import shared_length


class Slot:
    """The scheduler calls `prefill` while `is_prefilling`, then `decode` until the reply ends, then `finish`."""

    def __init__(
        self,
        sequence: Sequence,
        generation: Generation,
        drafter: Drafter | None = None,
        branch: int = 0,
        always_prefills: bool = False,
    ) -> None:
        """A later prompt is expected to share `branch` tokens with this one, so a snapshot is taken there.

        `always_prefills` reads the prompt even if no token is wanted, as a prompt cache needs.
        """
        self.sequence = sequence
        self.generation = generation
        self.drafter = drafter
        self.is_prefilling = not generation.reason or (always_prefills and not generation.replayed)
        self.has_begun = False  # until then, the sequence holds the request before this one
        self._engine = sequence.engine
        self._branch = branch
        self._unreported: list[Token] = list(generation.replayed)  # these follow the prefill's progress
        self._chunks: Generator[PromptProgress] | None = None
        self._engine.set_sampling(generation.sampler_settings(self._engine.vocabulary))
        generation.stats.backend = self._engine.backend_names
        generation.stats.graph_captures = self._engine.captures

    def prefill(self, is_cancelled: Callable[[], bool]) -> list[Event]:
        """Read one chunk of the prompt. A chunk can take a CPU minutes, so it is aborted once `is_cancelled`."""
        self._chunks = self._chunks or self._read_prompt(is_cancelled)
        try:
            progress = next(self._chunks)
        except StepAborted:
            self.cancel()
            return []
        if progress.tokens_read < progress.total:
            return [progress]
        self.is_prefilling = False
        self._chunks = None
        return [progress, *self._take_unreported()]

    def decode(self) -> list[Event]:
        """Draft, verify and commit. Plain decoding is the step with no draft."""
        generation, stats = self.generation, self.generation.stats
        start, replays_before = time.perf_counter(), self._engine.replays
        limit = min(MAX_SCORED_ROWS, generation.room) - 1
        draft = self.drafter.propose(generation.tokens, limit) if self.drafter else []
        filters = generation.filters(draft)
        fed = [generation.tokens[-1], *draft]
        if filters.masks is not None:
            fed = fed[: len(filters.masks)]
        taken = self._take(self.sequence.verify(fed, filters), draft)
        self.sequence.commit(len(taken))
        stats.steps += 1
        stats.drafted += len(draft)
        stats.graph_replays += self._engine.replays - replays_before
        stats.generate_seconds += time.perf_counter() - start
        return list(taken)

    def cancel(self) -> None:
        self.generation.cancel()
        if self.is_prefilling and self._chunks:
            self._chunks.close()
            self.sequence.abandon_step()  # a chunk may be half done, or only some stages may have read it
        self.is_prefilling = False

    def finish(self) -> list[Event]:
        self.let_the_drafter_follow()
        return [*self._take_unreported(), self.generation.finish()]

    def let_the_drafter_follow(self) -> None:
        """Between steps, a drafter may be one step behind."""
        if self.drafter and self.has_begun:
            self.drafter.follow(self.generation.tokens[: self.sequence.length + 1])

    def _take(self, picks: list[Pick], draft: list[int]) -> list[Token]:
        taken = self.generation.take([pick.token for pick in picks], draft)
        count = self.generation.request.logprobs
        if count is None or not taken:
            return taken
        logits = self._engine.sampler.logits[: len(taken)].cpu().numpy()
        return [
            replace(token, logprobs=logprobs_of(row, token.id, count)) for token, row in zip(taken, logits, strict=True)
        ]

    def _take_unreported(self) -> list[Token]:
        tokens, self._unreported = self._unreported, []
        return tokens

    def _read_prompt(self, is_cancelled: Callable[[], bool]) -> Generator[PromptProgress]:
        """Snapshots are taken where the prompt leaves the last history, at the branch, and at the prompt's end."""
        sequence, generation = self.sequence, self.generation
        start, end = time.perf_counter(), len(generation.tokens)
        shared = min(shared_length(sequence.tokens, generation.tokens), end - 1)  # the last token gives the logits
        sequence.rewind(shared)
        self.has_begun = True
        generation.stats.reused_tokens = sequence.length
        yield PromptProgress(sequence.length, end)
        wanted_snapshots = {shared, self._branch} if sequence.snapshots.slots else set()
        stops = sorted(at for at in wanted_snapshots if sequence.length < at < end - MAX_SCORED_ROWS)
        for stop in [*stops, end]:
            ids = generation.tokens[sequence.length : stop]
            wants_pick = stop == end and not generation.reason
            chunks = sequence.read(ids, generation.filters([]), stop - MAX_SCORED_ROWS, wants_pick)
            while sequence.length < stop:
                with self._engine.aborting_when(is_cancelled):
                    picks = next(chunks)
                self._unreported += self._take(picks, [])
                self.let_the_drafter_follow()
                if sequence.length == stop:
                    sequence.snapshot()
                generation.stats.prompt_seconds = time.perf_counter() - start
                yield PromptProgress(sequence.length, end)

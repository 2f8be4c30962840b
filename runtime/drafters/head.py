"""Guesses with a head that reads the target's own states."""

from longdraft.runtime.backends.sizes import PAGE
from longdraft.runtime.drafters.drafter import Ask, CommittedRows, DraftState, WantsMore
from longdraft.runtime.engine.head_runner import HeadDraft, HeadRunner
from longdraft.runtime.engine.model_runner import ModelRunner
from longdraft.runtime.engine.rows import Pick, Rows
from longdraft.runtime.engine.stage_state import StageState


def _rows(request: DraftState, position: int, ids: list[int]) -> Rows:
    """A head shares the target's slots and page numbers."""
    sequence = request.sequence
    return Rows(sequence.slot, sequence.page_numbers, position, ids, 0, position, position + len(ids))


class HeadDrafter:
    """It takes in accepted rows only, over whatever a draft left there, so it has nothing to undo."""

    can_stop = False
    can_catch_up = False
    least_guess_cost = 0.0

    def __init__(self, runner: HeadRunner, target: ModelRunner) -> None:
        self.runner = runner
        self.shared_state: StageState | None = runner.state
        self._target = target
        self._open = set[DraftState]()

    def observe(self, step: list[CommittedRows]) -> None:
        if newcomers := [fed for fed in step if fed.request not in self._open]:
            self._begin(newcomers)
        shift = self.runner.head.shift
        spans, sources = [], []
        for request, position, count, first_row, _ in step:
            known = min(position + count, len(request.tokens) - 1)  # a reply may end without a next token
            if known > position:
                spans.append(_rows(request, position + shift, request.tokens[position + shift : known + shift]))
                sources.append(first_row)
        if spans:
            self.runner.follow(spans, self._target.taps, sources)

    def guess(self, asks: list[Ask], wants_more: WantsMore) -> list[list[Pick]]:
        if self.runner.shortlist:
            self.runner.shortlist.choose_for([ask.request.tokens for ask in asks])
        return self.runner.draft([self._wanted(*ask) for ask in asks])

    def close(self, request: DraftState) -> None:
        self._open.discard(request)

    def forget(self) -> None:
        """Its state is in the target's pool."""

    def _begin(self, newcomers: list[CommittedRows]) -> None:
        """A head that pairs each token with the state before it has no state for the first row of a fresh page."""
        first_rows = []
        for request, position, *_ in newcomers:
            self._open.add(request)
            settings = request.sampler_settings(self._target.vocabulary)
            self.runner.sampler.set(request.sequence.slot, settings, request.tokens)
            if self.runner.head.shift and position % PAGE == 0:
                first_rows.append(_rows(request, position, request.tokens[position : position + 1]))
        if first_rows:
            self.runner.follow(first_rows, None, [0] * len(first_rows))

    def _wanted(self, request: DraftState, limit: int) -> HeadDraft:
        """A block drafter's guesses depend on its block's length. With fixed settings, that length is fixed too."""
        head, anchor = self.runner.head, len(request.tokens) - 1
        limit = min(limit, head.longest)
        room = limit if request.settings.tunes else min(request.settings.model, head.longest)
        block = head.block(request.tokens[-1], room)[: self.runner.settings.context - anchor]
        return HeadDraft(_rows(request, anchor, block), limit, request.settings.min_probability)

"""Drives a runner or a draft model for one sequence, with no scheduler."""

from longdraft.runtime.drafters.drafter import Ask, CommittedRows, DraftState
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.kv_cache.sequence import Sequence
from tests.support.runs import GREEDY


class Driver:
    """The sequence has slot 0, and the first pages in order."""

    def __init__(self, runner, sampling=GREEDY):
        self.runner, self.sampling = runner, sampling
        self.sequence = Sequence(0, page_numbers=list(range(runner.settings.context_pages)))
        runner.sampler.set(0, sampling.packed(runner.vocabulary))

    def read(self, tokens, after_each=lambda rows: None):
        for rows in self.sequence.prefill_rows(tokens, len(tokens), self.runner.chunk, len(tokens), True):
            self.runner.step([rows])
            self.sequence.commit(rows, len(rows.ids))
            after_each(rows)

    def verify(self, ids, kept):
        rows = self.sequence.verify_rows(ids)
        self.runner.step([rows])
        self.sequence.commit(rows, kept)


class Guesser:
    """Asks a draft model about one request."""

    def __init__(self, model, sampling=GREEDY, sequence=None, longest=15):
        self.model = model
        self.request = DraftState([], sequence or Sequence(0), sampling, DraftSettings(model=longest))

    def picks(self, tokens, limit, min_probability=0):
        self.request.tokens = tokens
        self.request.settings = DraftSettings(model=self.request.settings.model, min_probability=min_probability)
        return self.model.guess([Ask(self.request, limit)], lambda request, picks: True)[0]

    def draft(self, tokens, limit, min_probability=0):
        return [pick.token for pick in self.picks(tokens, limit, min_probability)]

    def observe(self, tokens, position, kept):
        self.request.tokens = tokens
        self.model.observe([CommittedRows(self.request, position, kept, 0, False)])


def head_after(driver, drafter, tokens):
    """Return a `Guesser` whose head has followed the target through all but the last of the tokens."""
    guesser = Guesser(drafter.model, driver.sampling, driver.sequence, drafter.longest)
    driver.read(tokens[:-1], lambda rows: guesser.observe(tokens, rows.position, len(rows.ids)))
    return guesser

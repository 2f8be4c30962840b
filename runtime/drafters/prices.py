"""Weighs guesses against the time that they take. Both are counted in tokens.

At the recent rate, the time that a choice takes would have given some tokens anyway. Those are its price.
A guess's reach is the chance that it and all the guesses before it are right, which is the tokens that it adds.
"""

from collections.abc import Sequence
from itertools import zip_longest

from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.drafters.costs import Costs


def best_rate(costs: Costs, drafts: Sequence[Sequence[float]], rows: int) -> float:
    """The highest `rate` that a step reaches with these drafts, given as reaches, all cut to one length."""
    if not drafts:
        return 1
    gains, sizes = [0.0], [rows]
    for column in zip_longest(*drafts):
        reaches = [reach for reach in column if reach is not None]
        gains.append(gains[-1] + sum(reaches))
        sizes.append(sizes[-1] + len(reaches))
    step_costs = costs.steps(sizes)
    return max((1 + gain / rows) * step_costs[0] / cost for gain, cost in zip(gains, step_costs, strict=True))


class Prices:
    """For one step, which has `rows` rows before any draft. `decoding` of those can have drafts."""

    def __init__(self, costs: Costs, rate: float, rows: int, decoding: int) -> None:
        """`rate` is how many tokens a row has lately given in the time of a step without drafts."""
        self._costs = costs
        self._rows = rows
        self._decoding = decoding
        sizes = costs.steps(range(rows, rows + decoding * MAX_SPAN_ROWS, decoding))
        self.undrafted = sizes[0]  # the cost of the step without drafts
        self._per_cost = rate * rows / self.undrafted
        share = self._per_cost / decoding
        round_cost = share * costs.step(decoding)
        # One sequence's part of the price, if every sequence verifies, or makes, so many guesses.
        self.verify = [share * (cost - self.undrafted) for cost in sizes]
        self.draft = [round_cost * cost for cost in costs.draft]

    def unshared(self, guesses: int, drafting: int) -> float:
        """What the sequences in a round of the draft model pay beyond `draft`, since the others stay out of it."""
        whole = self._per_cost * self._costs.draft[guesses] * self._costs.step(drafting)
        return whole - drafting * self.draft[guesses] if drafting < self._decoding else 0

    def best_worth(self, reaches: Sequence[float], shortest: int) -> float:
        """The most that one sequence can gain by verifying the start of a draft."""
        best = gain = 0.0
        for count, reach in enumerate(reaches, 1):
            gain += reach
            if count >= shortest:
                best = max(best, gain - self.verify[count])
        return best

    def best_lengths(self, drafts: Sequence[Sequence[float]], shortest: Sequence[int], spare_rows: int) -> list[int]:
        """Share the step's rows among drafts, given as the reaches of their guesses. The likeliest guesses go first."""
        offers = []  # minus the reach for each row, the draft, its length with this offer, and the rows that it adds
        for index, (reaches, least) in enumerate(zip(drafts, shortest, strict=True)):
            first = max(least, 1)
            if len(reaches) >= first:
                offers.append((-sum(reaches[:first]) / first, index, first, first))
                offers += [(-reach, index, length, 1) for length, reach in enumerate(reaches[first:], first + 1)]
        lengths = [0] * len(drafts)
        if not offers:
            return lengths
        offers.sort()
        costs = self._costs.steps(range(self._rows, self._rows + spare_rows + 1))
        best = gain = 0.0
        taken = added = 0
        for count, (minus_reach, _, _, rows) in enumerate(offers, 1):
            added += rows
            if added > spare_rows:
                break
            gain -= minus_reach * rows
            worth = gain - self._per_cost * (costs[added] - self.undrafted)
            if worth > best:
                best, taken = worth, count
        for _, index, length, _ in offers[:taken]:
            lengths[index] = length
        return lengths

"""Finds the tokens that a request can take from another reply, so that a sweep generates no thought twice."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from longdraft.runtime.generation.budget import BudgetKeeper
from longdraft.runtime.generation.events import Token
from longdraft.runtime.request import Request
from longdraft.runtime.requests.collector import ReplyCollector


def shared_tokens(request: Request, others: Iterable[ReplyCollector], piece: Callable[[int], bytes]) -> list[Token]:
    """The longest start that the request's reply is sure to have in common with one of the others."""
    alike = [other for other in others if _without_limits(other.request) == _without_limits(request)]
    return max((_common_start(request, other, piece) for other in alike), key=len, default=[])


def _without_limits(request: Request) -> Request:
    """A budget's message matters only once it is used up. A least length matters before."""
    budget = request.budget and request.budget.least and replace(request.budget, tokens=None, message=())
    return replace(request, max_tokens=None, budget=budget or None)


def _common_start(request: Request, other: ReplyCollector, piece: Callable[[int], bytes]) -> list[Token]:
    """Both replies are the same until one of their budgets is used up."""
    tokens = other.tokens[: request.max_tokens]
    if request.budget == other.request.budget:
        return tokens
    keepers = [BudgetKeeper(x, request.thinking, piece) for x in (request.budget, other.request.budget) if x]
    for token in tokens:
        if any(keeper.must_close for keeper in keepers):
            return tokens[: token.index]
        for keeper in keepers:
            keeper.observe(token.id, token.is_forced)
    return tokens

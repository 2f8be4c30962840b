"""A measured figure, with its spread over the rounds."""

import statistics
from collections.abc import Iterable

Figure = dict[str, float]


def figure(rounds: Iterable[float]) -> Figure:
    values = list(rounds)
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def shown(value: Figure, digits: int = 1) -> str:
    return f"{value['median']:.{digits}f} ({value['min']:.{digits}f} to {value['max']:.{digits}f})"

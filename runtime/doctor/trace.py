"""Records what each op writes at each position, so that two runs can be compared op by op."""

import functools
import zlib
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longdraft.runtime.backends.batch_table import decode_spans
from longdraft.runtime.backends.ops import Batch, Ops

_SKETCH = 16  # random projections that stand for a row, where nearness is enough
_Outputs = list[tuple[str | None, Any]]  # each buffer, after the name of the weight or layer that it belongs to


def _one(out: Any, owner: Any = None) -> _Outputs:
    return [(owner and owner.name, out)]


# From an op's arguments after the batch. The others write only state, whose faults show in the op that reads it.
_OUTPUTS: dict[str, Callable[..., _Outputs]] = {
    "embed": lambda table, out, ids=None: _one(out, table),
    "linear": lambda source, targets, add=False: [(weight.name, out) for weight, out in targets],
    "linear_groups": lambda x, stack, out: _one(out, stack),
    "per_head": lambda x, size, out, norm=None, angles=None: _one(out),
    "rescale": lambda x, how, out: _one(out),
    "short_convolution": lambda x, weights, ring, out: _one(out),
    "dilated_convolution": lambda x, weights, dilation, ring, out: _one(out),
    "sum_gated_streams": lambda x, gates, out: _one(out),
    "add_to_streams": lambda y, weights, x: _one(x),
    "gate_by_match": lambda keys, queries, y, out: _one(out),
    "attend": lambda q, k, v, how, out: _one(out, how.cache),
    "attend_shared": lambda q, how, out: _one(out, how),
    "route": lambda logits, rule, out: _one(out.weights),
    "experts": lambda source, routing, experts, out, add: _one(out, experts.down),
    "delta_rule": lambda x, rule, out: _one(out, rule),
    "merge_streams": lambda x, mix, out: _one(out),
    "spread_streams": lambda y, mix, x: _one(x),
}


class Place(NamedTuple):
    op: str
    owner: str  # the weight or layer, or else the last one before it
    owners_op: str  # the op that named the owner. A tied embedding is named by both `embed` and `linear`.
    repeat: int

    def __str__(self) -> str:
        return f"{self.op} ({self.owner})"


@functools.cache
def _projections(columns: int) -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal((columns, _SKETCH), np.float32)


class Trace:
    """It sees only steps that run without graphs. A rejected row's record is replaced by the true one's.

    Steps must have one sequence, and come with no pipeline, so that the ops come in the order of the layers.
    """

    def __init__(self, positions: int, exact: bool) -> None:
        self.records: dict[Place, NDArray[np.float64]] = {}  # in the order of the ops; NaN where there is none
        self._shape, self._exact = (positions, 1 if exact else _SKETCH), exact
        self._named, self._counts = ("", ""), Counter[str]()  # the latest owner with its op, and the ops since then

    def watch(self, ops: Ops) -> Any:
        return _Watched(ops, self)

    def add(self, op: str, owner: str | None, first: int, rows: NDArray[np.float32]) -> None:
        if owner is not None and (owner, op) != self._named:
            self._named, self._counts = (owner, op), Counter()
        self._counts[op] += 1
        place = Place(op, *self._named, self._counts[op])
        if place not in self.records:
            self.records[place] = np.full(self._shape, np.nan)
        own = self.records[place][first : first + len(rows)]
        rows = np.ascontiguousarray(rows[: len(own)])
        if self._exact:
            own[:, 0] = [zlib.crc32(row.data) for row in rows]
        else:
            own[:] = np.nan_to_num(rows @ _projections(rows.shape[1]), nan=1e30)

    def first_difference(self, other: "Trace") -> tuple[int, Place] | None:
        """The first position at which any bit differs, and the first op there."""
        found = []
        for place in filter(other.records.__contains__, self.records):
            (differing,) = np.nonzero(abs(self.records[place] - other.records[place])[:, 0] > 0)
            found += [(int(at), place) for at in differing[:1]]
        return min(found, key=lambda pair: pair[0], default=None)

    def errors(self, exact: "Trace") -> dict[Place, float]:
        """Each op's typical distance from the other trace, as a share of its size."""
        errors = {}
        for place in filter(exact.records.__contains__, self.records):
            mine, theirs = self.records[place], exact.records[place]
            shares = np.linalg.norm(mine - theirs, axis=1) / np.maximum(np.linalg.norm(theirs, axis=1), 1e-20)
            if len(shares := shares[~np.isnan(shares)]):
                errors[place] = float(np.quantile(shares, 0.75))
        return errors


class _Watched:
    def __init__(self, ops: Ops, trace: Trace) -> None:
        self._ops, self._trace = ops, trace

    def __getattr__(self, op: str) -> Callable[..., None]:
        def call(batch: Batch, *arguments: Any, **named: Any) -> None:
            getattr(self._ops, op)(batch, *arguments, **named)
            spans = decode_spans(batch.table.tolist())
            if op in _OUTPUTS and spans:
                (span,) = spans
                for owner, out in _OUTPUTS[op](*arguments, **named):
                    self._trace.add(op, owner, span.position, out[: span.rows].cpu().numpy())

        return call

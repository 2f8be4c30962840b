"""The operations that models are written against, and the things they act on.

Activations are float32 matrices with one row per token. An op touches only the live rows of its batch, writes into
buffers that the caller planned, and gives each row a result that depends on that row and its history alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from longdraft.runtime.backends.cache_types import CacheType, q8_row_size
from longdraft.runtime.backends.sizes import PAGE, ROW_ALIGNMENT, BatchShape, round_up

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """The rows of a step. What changes between steps is in device memory, so no capture can freeze it."""

    table: Tensor  # as `batch_table` lays it out
    pages: Tensor  # the page table: [slot, position // PAGE]. A row has one spare entry, for prefetching.
    shape: BatchShape

    @property
    def width(self) -> int:
        return self.shape.width

    @property
    def capacity(self) -> int:
        """The most positions in a sequence."""
        return (self.pages.shape[1] - 1) * PAGE

    def within(self, whole: Batch) -> Batch:
        """For a batch of some of `whole`'s rows: a narrow decoding step keeps its narrow kernels."""
        return replace(self, shape=whole.shape) if whole.shape.is_decode else self


@dataclass(frozen=True)
class Weight:
    """A matrix [rows, columns], or a stack of `count` of them, in the layout of the back end that loaded it."""

    name: str
    type: str
    rows: int
    columns: int
    data: tuple[Tensor, ...]
    count: int = 1
    bias: Tensor | None = None  # a vector; for a stack, a buffer with one row for each matrix
    lora: Lora | None = None  # back ends ignore it, and `AdaptedOps` applies it
    # Of a router: the quantized types of the experts that read its input next. A back end may quantize it for them too.
    expert_types: tuple[str, ...] = ()


@dataclass(frozen=True)
class Lora:
    """Adds `b (a x)` to a weight's product with x."""

    a: Weight
    b: Weight  # with the adapter's scale in it
    reduced: Tensor  # a buffer for `a x`


@dataclass(frozen=True)
class Store:
    """Keys or values, in the layout of the back end that made them."""

    type: CacheType
    data: tuple[Tensor, ...]


@dataclass(frozen=True)
class ExactTokens:
    """Float16 copies of a quantized cache's first and latest tokens. A row is all heads' keys, and then their values.

    A query at position p reads position t from these if `t < FIRST_EXACT` or `p - t < tail`.
    """

    tail: int
    first: Tensor  # for each slot
    ring: Tensor  # for each slot
    fresh: Tensor  # the step's own rows, which go into the ring once they have been attended to


@dataclass(frozen=True)
class KvCache:
    name: str
    heads: int
    head_size: int
    pages: int
    keys: Store
    values: Store
    # A layer with a window has a ring of pages for each slot. This constant page table then replaces the batch's.
    ring_table: Tensor | None = None
    exact: ExactTokens | None = None


@dataclass(frozen=True)
class Normed:
    """Stands for `x / sqrt(mean(x²) + eps) * scale`."""

    x: Tensor
    scale: Tensor
    eps: float


@dataclass(frozen=True)
class Norm:
    """As `Normed`, for each head."""

    scale: Tensor
    eps: float


# "gelu" is the tanh form. "swiglu_oai" is gpt-oss's: `gate * sigmoid(1.702 * gate)`, and 1 is added to the clipped x.
Activation = Literal["silu", "gelu", "swiglu_oai", "relu"]
GELU_TERMS = 2 * math.sqrt(2 / math.pi), 2 * math.sqrt(2 / math.pi) * 0.044715  # of g and g³, inside a sigmoid
OAI_SLOPE = 1.702
SMALLEST_MATCH = 1e-6


@dataclass(frozen=True)
class Glu:
    """Stands for `activation(min(gate, limit)) * clip(x, -limit, limit)`, times `sigmoid(share)`, which is one per row.

    With `head_norm`, each head of x is normed first. An op may then overwrite x.
    """

    x: Tensor
    gate: Tensor
    limit: float = math.inf
    share: Tensor | None = None
    head_norm: Norm | None = None
    activation: Activation = "silu"


@dataclass(frozen=True)
class SigmoidGated:
    """Stands for `sigmoid(gate) * x`."""

    x: Tensor
    gate: Tensor


@dataclass(frozen=True)
class Plain:
    x: Tensor


Source = Plain | Normed | Glu | SigmoidGated
Projection = tuple[Weight, "Tensor"]


class Temperature(NamedTuple):
    """Stands for `1 + slope * log(1 + position // period)`."""

    slope: float
    period: int


@dataclass(frozen=True)
class Rescale:
    """What is done to a row, in this order."""

    gate: Tensor | None = None  # x is multiplied by its SiLU. This cannot be combined with `add`.
    centers: bool = False  # whether the row's mean is taken off. This can be combined with nothing.
    norm: Norm | None = None
    groups: int = 1  # runs of columns that are normed apart. The norm has a weight for each column.
    factor: float = 1
    temperature: Temperature | None = None  # one more factor
    add: bool = False  # whether what the output holds is added
    gain: Tensor | None = None  # one number, which multiplies the sum
    cap: float = 0  # if set, the result is `cap * tanh(result / cap)`


@dataclass(frozen=True)
class RopeAngles:
    """Feature i of a head becomes `x[i] * cos[i] + x[i ^ 1] * sin[i]`."""

    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class AttentionMask:
    """A row at position p sees position t if `p - t < window`. Unless it is causal, it sees its span's later rows."""

    window: int = 1 << 30
    causal: bool = True
    first: int = 0  # `attend` sees no position before this one


@dataclass(frozen=True)
class AttentionArgs:
    """How one layer attends. The norms come before RoPE."""

    angles: RopeAngles
    cache: KvCache
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    mask: AttentionMask = AttentionMask()
    sinks: Tensor | None = None  # for each head, one more score whose value is zero


class Routing(NamedTuple):
    """Each row's experts, as int32 in rank order, and their weights."""

    experts: Tensor
    weights: Tensor


RoutingScore = Literal["softmax", "sigmoid", "sqrt_softplus"]


@dataclass(frozen=True)
class RoutingRule:
    """How a router's logits become a row's experts and their weights.

    An expert's score is its share of a softmax over all experts, or a function of its own logit. The experts with the
    highest `score + bias` are chosen, and a tie goes to the lower index. A softmax with no bias ranks by the logits,
    which keeps apart the scores that round to zero.

    A weight is the expert's score times `scale`. If `normalized`, it is divided by the sum of the chosen scores.
    """

    score: RoutingScore = "softmax"
    normalized: bool = True
    scale: float = 1
    bias: Tensor | None = None  # affects the choice, but not the weights
    # Hash routing: a table of the experts for each token id. It replaces the choice by score.
    table: Tensor | None = None
    # Only the experts of the best `used_groups` can be chosen. A group's rank is the sum of its best two.
    groups: int = 1
    used_groups: int = 1
    expert_scales: Tensor | None = None  # each expert's own factor, on top of `scale`


@dataclass(frozen=True)
class Experts:
    """If `gate` is `up`, it is multiplied once. With "relu", that gives a squared ReLU."""

    gate: Weight
    up: Weight
    down: Weight
    limit: float = math.inf
    # Whether the two ops before are the router's `linear`, on the same normed input, and `route`. A back end may then
    # reuse the copy of the input that it made for the router.
    follows_router: bool = False
    activation: Activation = "silu"

    @property
    def stacks(self) -> list[Weight]:
        return [self.up, self.down] if self.gate is self.up else [self.gate, self.up, self.down]


@dataclass(frozen=True)
class ExpertCall:
    """The arguments of `Ops.experts`."""

    source: Source
    routing: Routing
    experts: Experts
    out: Tensor
    add: bool


@dataclass(frozen=True)
class Mamba2:
    """What turns a `DeltaRule` into Mamba-2, with C as q, B as k and dt as alpha.

    q and k are not normed, the state is not corrected by what it recalls, and beta is the time step.
    """

    value_size: int  # of a head
    conv_bias: Tensor
    skip: Tensor  # for each value head, how much of v is added to its result


@dataclass(frozen=True)
class DeltaRule:
    """A Gated DeltaNet layer. An input row is q, k and v, then beta and alpha, each padded to `gates` values."""

    name: str
    key_heads: int
    value_heads: int
    head_size: int
    eps: float
    conv_weights: Tensor  # of the convolution: [step, channel], flattened, oldest first
    decay: Tensor  # per value head
    decay_bias: Tensor
    ring: Tensor  # earlier input rows, for each slot
    state: Tensor  # for each slot, one row of value_heads * head_size * value_size numbers, in the back end's own order
    key_run: int = 1  # value head h uses key head `h // key_run % key_heads`
    mamba: Mamba2 | None = None

    @property
    def value_size(self) -> int:
        return self.mamba.value_size if self.mamba else self.head_size

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.head_size + self.value_heads * self.value_size

    @property
    def gates(self) -> int:
        return round_up(self.value_heads, ROW_ALIGNMENT)

    @property
    def steps(self) -> int:
        return len(self.conv_weights) // self.channels


@dataclass(frozen=True)
class StreamMix:
    """The weights of a hyper-connection are `mixes * scale + base`, with one scale for each of their three parts."""

    mixes: Tensor  # for each row: one per stream to merge by, then one per stream and a square matrix to spread by
    base: Tensor
    scale: Tensor
    eps: float
    rounds: int  # of Sinkhorn's iteration


@dataclass(frozen=True)
class Compressor:
    """Pools each block of `ratio` positions into an entry, with a softmax over the positions for each feature.

    An input row is values and then scores. With an overlap of 2 each is twice an entry's size, and an entry also pools
    the block before it: that one's first features, and its own last.
    """

    ratio: int
    overlap: int
    ape: Tensor  # added to the scores: [position in the block, feature], flattened
    norm: Norm
    angles: RopeAngles  # by the position at which each row's block starts
    ring: Tensor  # earlier input rows, for each slot
    entries: Tensor  # paged: each page has PAGE // ratio rows

    @property
    def reach(self) -> int:
        return self.ratio * self.overlap


class Index(NamedTuple):
    keys: Tensor  # one for each entry, paged as the entries are
    ratio: int
    chosen: Tensor  # int32, for each row


def vector_size(vectors: Tensor) -> int:
    """The features in each row of a window or of entries. Rows of int8 are `q8_0`: see `q8_row_bytes`."""
    return q8_row_size(vectors.shape[-1]) if vectors.element_size() == 1 else vectors.shape[-1]


@dataclass(frozen=True)
class SharedAttentionArgs:
    """Each vector is both key and value, for all heads. A row sees the entries whose blocks have ended."""

    name: str
    sinks: Tensor  # for each head, one more score whose value is zero
    window: Tensor | None  # a ring for each slot. Without one, the mask's window is 0.
    mask: AttentionMask
    entries: Tensor | None = None
    ratio: int = 1
    chosen: Tensor | None = None  # the rows of `entries` to attend to, if not all
    key_only: int = 0  # the features at the end of a vector that are no part of its value
    value_only: int = 0  # the features at its start that are no part of its key
    # Above 1, `chosen` lists blocks of this many entries. A row then also sees the entries of its unfinished block.
    block: int = 1

    @property
    def ring(self) -> Tensor:
        """The window, or else a stand-in of the right type, which is never read."""
        if self.window is not None:
            return self.window
        assert self.entries is not None
        return self.entries[None]

    @property
    def size(self) -> int:
        return vector_size(self.ring)

    @property
    def value_size(self) -> int:
        return self.size - self.key_only

    @property
    def key_size(self) -> int:
        return self.size - self.value_only

    @property
    def most_entries(self) -> int:
        """Or blocks, if `chosen` lists those."""
        return 0 if self.entries is None else 1 << 30 if self.chosen is None else self.chosen.shape[1]


FEATURES, FEATURE_EPS = 5, 1e-5


class CandidateFeatures(NamedTuple):
    """LiLiCorr's five numbers for each candidate, after a LayerNorm. Zeros pad each candidate's to `ROW_ALIGNMENT`.

    They are: its log probability, its probability, its logit less the best, its rank over the last rank, and 1 if it
    is the best.
    """

    scale: Tensor
    bias: Tensor
    out: Tensor


class Candidates(NamedTuple):
    """The best tokens in each row of a drafter's block, in the order of their logits. Its first row is the anchor."""

    ids: Tensor  # int32
    logits: Tensor
    slots: Tensor  # int32: the row's place after the anchor, from 0. The anchor has 0 too.
    features: CandidateFeatures | None = None


class Lattice(NamedTuple):
    """How well each candidate follows each one of the row before: by `outgoing · (gate * incoming)`.

    `outgoing` and `incoming` have a vector for each candidate. In the anchor's row, `first` stands for `outgoing`.
    """

    candidates: Candidates
    first: Tensor
    outgoing: Tensor
    incoming: Tensor
    gate: Tensor | None = None
    adds_logits: bool = False  # whether a candidate's own logit is added to that score


class SamplerBuffers(NamedTuple):
    """What the host tells the sampler, as `sampling_rule` lays it out. All are int32."""

    settings: Tensor  # for each slot
    history: Tensor  # for each slot, its tokens by position. Only the penalties read it.
    masks: Tensor  # for each row
    logit_offsets: Tensor  # for each row


class Ops(Protocol):
    def embed(self, batch: Batch, table: Weight, out: Tensor, ids: Tensor | None = None) -> None:
        """Look up each row's token, or else its entry in `ids`, which is one int32 column."""

    def rotation(
        self, batch: Batch, frequencies: Tensor, magnitude: float, out: RopeAngles, block: int = 1, offset: int = 0
    ) -> None:
        """Work out each row's RoPE angles from float64 turns per position. `magnitude` scales the turned features.

        Positions are rounded down to a multiple of `block`, and then `offset` is added.
        """

    def linear(self, batch: Batch, source: Source, targets: Sequence[Projection], add: bool = False) -> None:
        """Multiply the source by each weight's transpose, and store the result or add it to the buffer."""

    def linear_groups(self, batch: Batch, x: Tensor, stack: Weight, out: Tensor) -> None:
        """Cut x and `out` into runs of columns, one for each matrix of the stack, and multiply each by its own."""

    def per_head(
        self,
        batch: Batch,
        x: Tensor,
        size: int,
        out: Tensor,
        norm: Norm | None = None,
        angles: RopeAngles | None = None,
    ) -> None:
        """Copy x, which may be `out`. On the way, norm each run of `size` features, and then turn the last of them."""

    def rescale(self, batch: Batch, x: Tensor, how: Rescale, out: Tensor) -> None:
        """x may be `out`."""

    def store(self, batch: Batch, k: Tensor, v: Tensor, how: AttentionArgs) -> None:
        """Turn k, and put it in the cache with v."""

    def attend(self, batch: Batch, q: Tensor, k: Tensor, v: Tensor, how: AttentionArgs, out: Tensor) -> None:
        """Store k and v, turn q, and attend through the cache. q is overwritten."""

    def route(self, batch: Batch, logits: Tensor, rule: RoutingRule, out: Routing) -> None:
        """Choose each row's experts."""

    def experts(self, batch: Batch, source: Source, routing: Routing, experts: Experts, out: Tensor, add: bool) -> None:
        """Sum the chosen experts' results by their weights, in rank order. No other expert is read.

        With quantized stacks and a plain or normed source, all devices give the bits of `portable.py`.
        """

    def delta_rule(self, batch: Batch, x: Tensor, rule: DeltaRule, out: Tensor) -> None:
        """Convolve, and run the recurrence token by token from where its state stands. Earlier rows are in the ring.

        The state is saved only up to the span's `state_until`, so the rows after that can still be rejected.
        At position 0 it is zero. The rows of x then go into the ring, as `remember` puts them.
        """

    def short_convolution(self, batch: Batch, x: Tensor, weights: Tensor, ring: Tensor, out: Tensor) -> None:
        """A row of x is B, C and v. Convolve `B * v` along the positions, and multiply the result by C.

        `weights` is [step, channel], flattened, oldest first. Earlier rows are in the ring, and x then goes into it.
        """

    def dilated_convolution(
        self, batch: Batch, x: Tensor, weights: Tensor, dilation: int, ring: Tensor, out: Tensor
    ) -> None:
        """Convolve x over positions that are `dilation` apart, and add the result's SiLU to `out`.

        The weights and the ring are as in `short_convolution`.
        """

    def sum_gated_streams(self, batch: Batch, x: Tensor, gates: Tensor, out: Tensor) -> None:
        """Sum the streams of `x * sigmoid(gates)`."""

    def add_to_streams(self, batch: Batch, y: Tensor, weights: Tensor, x: Tensor) -> None:
        """Add `2 * sigmoid(weight) * y` to each stream of x. A row has one weight for each stream."""

    def gate_by_match(self, batch: Batch, keys: Tensor, queries: Tensor, y: Tensor, out: Tensor) -> None:
        """Give each stream of `out` a copy of y, times `sigmoid(sign(s) * sqrt(max(|s|, SMALLEST_MATCH)))`.

        s is the dot product of the stream's key and query, divided by the root of their size.
        """

    def merge_streams(self, batch: Batch, x: Tensor, mix: StreamMix | None, out: Tensor) -> None:
        """Sum the streams of x, each times `sigmoid(weight) + eps`. With no mix, take their mean."""

    def spread_streams(self, batch: Batch, y: Tensor, mix: StreamMix, x: Tensor) -> None:
        """Mix x's streams by the balanced matrix, whose rows are sources. Add `2 * sigmoid(weight) * y` to each."""

    def compress(self, batch: Batch, x: Tensor, how: Compressor) -> None:
        """Write the entry of each block that ends in the batch."""

    def choose_entries(self, batch: Batch, q: Tensor, weights: Tensor, index: Index) -> None:
        """List each row's best entries in the order of their positions, as rows of the paged matrix.

        A score is the weighted sum of each head's `relu(q · key)`. Ties go to the earlier entry.
        """

    def attend_shared(self, batch: Batch, q: Tensor, how: SharedAttentionArgs, out: Tensor) -> None:
        """One softmax over the window, the entries and the sink. The batch's own rows are in the window already."""

    def scatter(self, batch: Batch, x: Tensor, columns: Tensor, out: Tensor) -> None:
        """Copy each column of x to the listed column of `out`."""

    def remember(self, batch: Batch, x: Tensor, ring: Tensor) -> None:
        """Put the row at position p into row `p % length` of its slot's ring, which is float32 or float16."""

    def store_entries(self, batch: Batch, x: Tensor, entries: Tensor) -> None:
        """Put each row into a paged matrix that has a row for each position."""

    def take_rows(self, batch: Batch, x: Tensor, out: Tensor) -> None:
        """Give each row a copy of the row of x that its record names as its source."""

    def span_convolution(self, batch: Batch, x: Tensor, coefficients: Tensor, base: Tensor, out: Tensor) -> None:
        """Convolve x over the earlier rows of its span. Each row's weights are `base + coefficients`.

        `base` is [tap, column], flattened, with the row's own tap first.
        A row of `coefficients` is [tap, group of columns].
        """

    def top_candidates(self, batch: Batch, logits: Tensor, out: Candidates) -> None:
        """Find each row's candidates. A tie goes to the lower id."""

    def attend_candidates(self, batch: Batch, qkv: Tensor, bias: Tensor, count: int, heads: int, out: Tensor) -> None:
        """Each of a row's `count` candidates attends to all those of its span. A span's first row takes no part.

        A row of `qkv` has q, k and v for each candidate in turn. `bias` is [head, candidate, candidate], flattened.
        """

    def score_candidates(self, batch: Batch, how: Lattice, logits: Tensor) -> None:
        """Give each row the scores of its source row's candidates after its token. Other logits become the lowest."""

    def sample(self, batch: Batch, logits: Tensor, how: SamplerBuffers, picks: Tensor) -> None:
        """Pick each row's next token as `sampling_rule` describes."""

    def extend(self, batch: Batch, picks: Tensor, confidence: Tensor | None, history: Tensor, drafts: Tensor) -> None:
        """Add each row's pick to its draft, and move the row on to that token. Each span has one row.

        A draft ends at its limit, or at the first pick whose chance is below its lowest. The chance is the pick's
        probability, or the sigmoid of `confidence`. `sampling_rule` lays out a row of `drafts`.

        The batch is then cut after the last row whose draft goes on. The rows must come in the order of falling limits.
        A row whose draft has ended may thus stay live, but never moves past its limit.
        """

"""The kernels of DFlash2 and LiLiCorr: a convolution within a block, and the scoring of each row's candidates."""

import triton
import triton.language as tl

from longdraft.runtime.backends import ops, sizes
from longdraft.runtime.backends.cuda.batch import FIRST_ROW, ROW_COUNT, SOURCE, TOKEN, live_rows, row_record, span_of
from longdraft.runtime.backends.cuda.ordering import wait_for_inputs
from longdraft.runtime.backends.cuda.sample import ID_MASK, LARGEST_LOGIT, logits_of, rank_keys

FEATURES, FEATURE_EPS, PADDED_FEATURES = map(tl.constexpr, (ops.FEATURES, ops.FEATURE_EPS, sizes.ROW_ALIGNMENT))


@triton.jit
def span_convolution(
    batch: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    coefficients: tl.tensor,
    coefficient_stride: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    columns: tl.tensor,
    TAPS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        earlier_rows = row - tl.load(span_of(batch, row) + FIRST_ROW)
        column, total = tl.program_id(1) * SIZE + tl.arange(0, SIZE), tl.zeros((SIZE,), tl.float32)
        is_used = column < columns
        for tap in tl.static_range(TAPS):
            at = tap * columns + column
            own = tl.load(coefficients + row * coefficient_stride + at // GROUP, is_used, 0.0)
            values = tl.load(x + (row - tap) * stride + column, is_used & (earlier_rows >= tap), 0.0)
            total += (tl.load(base + at, is_used, 0.0) + own) * values
        tl.store(out + row * out_stride + column, total, is_used)


@triton.jit
def _chunk_of(logits: tl.tensor, chunk: tl.tensor, vocabulary: tl.tensor, SIZE: tl.constexpr) -> tl.tuple:
    """Its logits and their rank keys. Past the vocabulary, a key is 0."""
    token = chunk * SIZE + tl.arange(0, SIZE)
    values = tl.load(logits + token, token < vocabulary, -LARGEST_LOGIT)
    return values, tl.where(token < vocabulary, rank_keys(values, token), 0)


@triton.jit
def top_candidates(
    batch: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    list_stride: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    features: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    COUNT: tl.constexpr,
    RANKS: tl.constexpr,
    CHUNKS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """One pass finds each chunk's best key. Each candidate then takes one more look, at its own chunk."""
    wait_for_inputs()
    row = tl.program_id(0)
    if row < live_rows(batch):
        logits += row * stride
        chunks, rank = tl.arange(0, CHUNKS), tl.arange(0, RANKS)
        best_keys, found = tl.zeros((CHUNKS,), tl.int64), tl.zeros((RANKS,), tl.int64)
        for chunk in range(tl.cdiv(vocabulary, SIZE)):
            best_keys = tl.where(chunks == chunk, tl.max(_chunk_of(logits, chunk, vocabulary, SIZE)[1]), best_keys)
        for index in range(COUNT):
            key = tl.max(best_keys)
            own_chunk = ((key & ID_MASK) ^ ID_MASK).to(tl.int32) // SIZE
            keys = _chunk_of(logits, own_chunk, vocabulary, SIZE)[1]
            best_keys = tl.where(chunks == own_chunk, tl.max(tl.where(keys < key, keys, 0)), best_keys)
            found = tl.where(rank == index, key, found)
        top = tl.where(rank < COUNT, logits_of(found), -LARGEST_LOGIT)
        tl.store(ids + row * list_stride + rank, ((found & ID_MASK) ^ ID_MASK).to(tl.int32), rank < COUNT)
        tl.store(values + row * list_stride + rank, top, rank < COUNT)
        tl.store(slots + row * slot_stride, tl.maximum(row - tl.load(span_of(batch, row) + FIRST_ROW) - 1, 0))
        if features is not None:
            peak, masses = tl.max(top), tl.zeros((SIZE,), tl.float32)
            for chunk in range(tl.cdiv(vocabulary, SIZE)):
                masses += tl.exp(_chunk_of(logits, chunk, vocabulary, SIZE)[0] - peak)
            _store_features(features + row * COUNT * PADDED_FEATURES, top - peak, tl.sum(masses), scale, bias, COUNT)


@triton.jit
def _store_features(
    out: tl.tensor, below_best: tl.tensor, mass: tl.tensor, scale: tl.tensor, bias: tl.tensor, COUNT: tl.constexpr
) -> None:
    rank, feature = tl.arange(0, below_best.shape[0])[:, None], tl.arange(0, PADDED_FEATURES)[None, :]
    logprob, is_feature = below_best[:, None] - tl.log(mass), feature < FEATURES
    raw = tl.where(feature == 0, logprob, tl.where(feature == 1, tl.exp(logprob), below_best[:, None]))
    raw = tl.where(feature == 3, rank / max(COUNT - 1, 1), tl.where(feature == 4, (rank == 0).to(tl.float32), raw))
    raw = tl.where(is_feature & (rank < COUNT), raw, 0.0)
    centered = tl.where(is_feature, raw - tl.sum(raw, 1)[:, None] / FEATURES, 0.0)
    normed = centered * tl.rsqrt(tl.sum(centered * centered, 1)[:, None] / FEATURES + FEATURE_EPS)
    result = normed * tl.load(scale + feature, is_feature, 0.0) + tl.load(bias + feature, is_feature, 0.0)
    tl.store(out + rank * PADDED_FEATURES + feature, result, rank < COUNT)


@triton.jit
def attend_candidates(
    batch: tl.tensor,
    qkv: tl.tensor,
    bias: tl.tensor,
    most_nodes: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    RANKS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """A program has one head of one candidate, and reads one row's candidates at a time."""
    wait_for_inputs()
    row, head, own_rank = tl.program_id(0), tl.program_id(1) // COUNT, tl.program_id(1) % COUNT
    if row < live_rows(batch):
        span = span_of(batch, row)
        first = tl.load(span + FIRST_ROW) + 1
        if row >= first:
            WIDTH: tl.constexpr = HEADS * HEAD
            rank, feature = tl.arange(0, RANKS), tl.arange(0, FEATURES)
            is_used = (rank < COUNT)[:, None] & (feature < HEAD)[None, :]
            qkv += head * HEAD
            q = tl.load(qkv + (row * COUNT + own_rank) * 3 * WIDTH + feature, feature < HEAD, 0.0) * HEAD**-0.5
            bias += (head * most_nodes + (row - first) * COUNT + own_rank) * most_nodes
            peak, mass, total = -LARGEST_LOGIT, 0.0, tl.zeros((FEATURES,), tl.float32)
            for slot in range(tl.load(span + ROW_COUNT) - 1):
                place = qkv + ((first + slot) * COUNT + rank[:, None]) * 3 * WIDTH + feature[None, :]
                scores = tl.sum(tl.load(place + WIDTH, is_used, 0.0) * q[None, :], 1)
                scores += tl.load(bias + slot * COUNT + rank, rank < COUNT, -LARGEST_LOGIT)
                higher = tl.maximum(peak, tl.max(scores))
                weights, kept = tl.exp(scores - higher), tl.exp(peak - higher)
                total = total * kept + tl.sum(tl.load(place + 2 * WIDTH, is_used, 0.0) * weights[:, None], 0)
                peak, mass = higher, mass * kept + tl.sum(weights)
            tl.store(out + (row * COUNT + own_rank) * WIDTH + head * HEAD + feature, total / mass, feature < HEAD)


@triton.jit
def clear_logits(
    batch: tl.tensor, out: tl.tensor, stride: tl.tensor, vocabulary: tl.tensor, SIZE: tl.constexpr
) -> None:
    wait_for_inputs()
    row, token = tl.program_id(0), tl.program_id(1) * SIZE + tl.arange(0, SIZE)
    if row < live_rows(batch):
        tl.store(out + row * stride + token, -LARGEST_LOGIT, token < vocabulary)


@triton.jit
def score_candidates(
    batch: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    ids: tl.tensor,
    logits: tl.tensor,
    list_stride: tl.tensor,
    slots: tl.tensor,
    slot_stride: tl.tensor,
    first: tl.tensor,
    outgoing: tl.tensor,
    incoming: tl.tensor,
    gate: tl.tensor,
    COUNT: tl.constexpr,
    RANKS: tl.constexpr,
    HEAD: tl.constexpr,
    FEATURES: tl.constexpr,
) -> None:
    """A program has one candidate. `HEAD` is the length of the vectors. `logits` is None if they are not added."""
    wait_for_inputs()
    index, candidate = tl.program_id(0), tl.program_id(1)
    if index < live_rows(batch):
        row, token = tl.load(row_record(batch, index) + SOURCE), tl.load(row_record(batch, index) + TOKEN)
        rank, feature = tl.arange(0, RANKS), tl.arange(0, FEATURES)
        is_used, follows_a_guess = feature < HEAD, tl.load(slots + row * slot_stride) > 0
        chosen = tl.max(tl.where(tl.load(ids + (row - 1) * list_stride + rank, rank < COUNT, -1) == token, rank, 0))
        query = tl.load(outgoing + ((row - 1) * COUNT + chosen) * HEAD + feature, is_used & follows_a_guess, 0.0)
        query += tl.load(first + (row - 1) * HEAD + feature, is_used & ~follows_a_guess, 0.0)
        if gate is not None:
            query *= tl.load(gate + row * HEAD + feature, is_used, 0.0)
        score = tl.sum(query * tl.load(incoming + (row * COUNT + candidate) * HEAD + feature, is_used, 0.0))
        if logits is not None:
            score += tl.load(logits + row * list_stride + candidate)
        tl.store(out + index * out_stride + tl.load(ids + row * list_stride + candidate), score)

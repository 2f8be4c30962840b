"""The `extend` op: it adds each pick of a draft head to its draft, and moves the batch on to the next draft step."""

from longdraft.runtime.backends.cpu.batch import BatchTable
from longdraft.runtime.backends.cpu.builder import F32, I32, I64, Variable
from longdraft.runtime.backends.cpu.kernel import Kernel
from longdraft.runtime.backends.cpu.maths import sigmoid
from longdraft.runtime.backends.sampling_rule import (
    DRAFT_HEADER_WORDS,
    DRAFT_LENGTH,
    DRAFT_LIMIT,
    DRAFT_LOWEST_CHANCE,
    DRAFT_TRIES,
)


def extend(k: Kernel) -> None:
    batch = BatchTable(k)
    history, drafts, picks, confidence = (k.matrix() for _ in range(4))
    k.tile(k.constant(I64, 1))
    live = k.variable(I64)
    with k.loop(0, batch.live) as index:
        draft, row = drafts[index], batch.row(index)
        length, tries, limit = ((draft + 4 * word).load(I32) for word in (DRAFT_LENGTH, DRAFT_TRIES, DRAFT_LIMIT))
        token, chance = picks[index].load(I32), Variable((picks[index] + 4).load(F32))
        with k.when(confidence.address > 0):
            chance.value = sigmoid(k, confidence[index].load(F32))
        is_kept = length.equals(tries) & (token >= 0) & (chance.value >= (draft + 4 * DRAFT_LOWEST_CHANCE).load(F32))
        with k.when(is_kept):
            (draft + 4 * DRAFT_HEADER_WORDS + length.to(I64) * 8).store(k.vector([token, chance.value.view(I32)]))
            (draft + 4 * DRAFT_LENGTH).store(length + 1)
        (draft + 4 * DRAFT_TRIES).store(tries + 1)
        with k.when(tries + 1 < limit):
            position = row.position + 1
            (history[row.slot] + position * 4).store(token.at_least(0))
            row.set("token", token.at_least(0).to(I64))
            row.set("position", position)
            row.set("source", row.source + 1)
            batch.span_of(row).set("position", position)
            live.value = is_kept.choose(index + 1, live.value)
    batch.cut_after(live.value)

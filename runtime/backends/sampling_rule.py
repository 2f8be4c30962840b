"""What the `sample` op reads, does and writes, on every back end.

For the row at position p, with the settings and the history of its slot:
1. Penalize the tokens among the last `last_n` up to p, and remove the banned ones. If `has_offsets` is set, add the
   row's logit offsets: a count, and then pairs of a token and the bits of a float32, with no token twice.
   If `masked` is set, remove each token t for which bit `t % 32` of word `t // 32` in the row's mask is clear.
2. Rank by logit, with ties going to the lower id. Keep the first `top_k`, then the shortest prefix of those that holds
   `top_p` of their probability, then those at least `min_p` times as likely as the first.
3. Pick the largest `logit / temperature + noise(seed, p + noise_offset, id)`, or the first if the temperature is 0.

The noise is Gumbel, so the pick is an exact sample. It comes from a hash, so there is no generator state to roll back.
A row of `picks` gets the id, or NOT_FINITE, and the float32 bits of its probability among the first `top_k`.
"""

import numpy as np
from numpy.typing import NDArray

from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS

MAX_BANNED, MAX_OFFSETS = 16, 2048
OFFSET_WORDS = 1 + 2 * MAX_OFFSETS
SETTINGS = np.dtype(
    [
        ("seed", np.uint32),
        ("noise_offset", np.int32),  # the tokens that context shifts have dropped
        ("top_k", np.int32),  # at least 1
        ("last_n", np.int32),
        ("temperature", np.float32),
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("repeat", np.float32),
        ("frequency", np.float32),
        ("presence", np.float32),
        ("masked", np.int32),
        ("has_offsets", np.int32),
        ("banned_count", np.int32),
        ("banned", np.int32, MAX_BANNED),
    ]
)
SETTINGS_WORDS = SETTINGS.itemsize // 4
WORD_OF = {name: field[1] // 4 for name, field in (SETTINGS.fields or {}).items()}

# A row of the `extend` op's drafts starts with these words. A token and its chance follow for each guess.
DRAFT_LENGTH, DRAFT_TRIES, DRAFT_LIMIT, DRAFT_LOWEST_CHANCE = range(4)
DRAFT_HEADER_WORDS = 4
DRAFT_WORDS = DRAFT_HEADER_WORDS + 2 * MAX_SPAN_ROWS

NOT_FINITE = -1
ID_BITS = 24  # a rank key is a logit's 32 ordered bits, followed by the id's inverted bits
LARGEST_LOGIT = 1e30  # penalties saturate here

# The constants of the SplitMix64 generator.
STRIDE = 0x9E3779B97F4A7C15
MIX_FIRST = 0xBF58476D1CE4E5B9
MIX_SECOND = 0x94D049BB133111EB


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def _mix(x: NDArray[np.integer]) -> NDArray[np.integer]:
    x = (x ^ x >> 30) * np.uint64(MIX_FIRST)
    x = (x ^ x >> 27) * np.uint64(MIX_SECOND)
    return x ^ x >> 31


def noise(seed: int, position: int, ids: NDArray[np.integer]) -> NDArray[np.float64]:
    stream = _mix(np.array([seed << 32 | position], np.uint64) + np.uint64(STRIDE))
    bits = _mix(stream + (ids.astype(np.uint64) + 1) * np.uint64(STRIDE)) >> 41
    return -np.log(-np.log((bits + 0.5) / 2**23))

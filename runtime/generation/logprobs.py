"""Log probabilities from a row's raw logits. They are worked out on the host, and only when a request asks."""

import numpy as np
from numpy.typing import NDArray

from longdraft.runtime.generation.events import Logprobs


def logprobs_of(logits: NDArray[np.float32], token: int, count: int) -> Logprobs:
    """The token's own, and those of the `count` likeliest tokens. Ties go to the lower id, as in the sampler."""
    shifted = logits.astype(np.float64) - float(logits.max())
    # Rounding to float32 hides the last bits of float64's exp, which differ between processors.
    values = (shifted - np.log(np.exp(shifted).sum())).astype(np.float32)
    count = min(count, len(logits))
    candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count]) if count else np.arange(0)
    likeliest = candidates[np.argsort(-logits[candidates], kind="stable")[:count]]
    return Logprobs(float(values[token]), list(zip(likeliest.tolist(), values[likeliest].tolist(), strict=True)))

"""The sampling rule, written with a sort."""

import numpy as np
from numpy.typing import NDArray

from longdraft.runtime.backends.sampling_rule import LARGEST_LOGIT, NOT_FINITE, noise


def pick_token(
    logits: NDArray[np.float32],
    history: NDArray[np.int32],
    settings: np.void,
    mask: NDArray[np.int32],
    logit_offsets: NDArray[np.int32],
) -> tuple[int, float]:
    if not np.isfinite(logits).all():
        return NOT_FINITE, 0
    logits = _penalized(logits, history, settings)
    if settings["has_offsets"]:
        pairs = logit_offsets[1 : 1 + 2 * logit_offsets[0]]
        logits[pairs[::2]] += pairs.view(np.float32)[1::2]
    if settings["masked"]:
        logits[np.unpackbits(mask.view(np.uint8), count=len(logits), bitorder="little") == 0] = -np.inf
    ranked = np.argsort(-logits, kind="stable")[: settings["top_k"]]
    ranked = ranked[logits[ranked] > -np.inf]
    below_best = logits[ranked].astype(np.float64) - logits[ranked[0]]
    weights = np.exp(below_best)
    kept = weights >= settings["min_p"]
    if settings["top_p"] < 1:
        kept[1:] &= weights.cumsum()[:-1] < settings["top_p"] * weights.sum()
    rank = 0
    if settings["temperature"] > 0:
        position = len(history) - 1 + int(settings["noise_offset"])
        scores = below_best / settings["temperature"] + noise(int(settings["seed"]), position, ranked)
        rank = int(np.where(kept, scores, -np.inf).argmax())
    return int(ranked[rank]), weights[rank] / weights.sum()


def _penalized(logits: NDArray[np.float32], history: NDArray[np.int32], settings: np.void) -> NDArray[np.float32]:
    seen, counts = np.unique(history[max(len(history) - settings["last_n"], 0) :], return_counts=True)
    with np.errstate(over="ignore"):
        scaled = np.where(logits[seen] > 0, logits[seen] / settings["repeat"], logits[seen] * settings["repeat"])
    penalty = counts.astype(np.float32) * settings["frequency"] + settings["presence"]
    logits = logits.copy()
    logits[seen] = np.clip(scaled - penalty, -LARGEST_LOGIT, LARGEST_LOGIT)
    logits[settings["banned"][: settings["banned_count"]]] = -np.inf
    return logits

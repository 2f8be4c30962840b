"""What each drafter and length gains on real prompts, and what it costs."""

import random
import statistics
from dataclasses import replace
from typing import Any, NamedTuple

from longdraft.gguf_loader.progress import note
from longdraft.runtime.bench.figures import figure
from longdraft.runtime.config.drafter_choice import DrafterChoice
from longdraft.runtime.config.options import AUTO, NGRAM
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.generation.events import Finished, Stats, Token
from longdraft.runtime.progress_bars import progress_bar
from longdraft.runtime.request import Request
from longdraft.runtime.worker.job import Job
from longdraft.runtime.worker.loaded_models import LoadedModels

_NGRAM_LENGTHS, _MODEL_LENGTHS = (3, 7, 15), (1, 2, 3, 5, 7, 11, 15)


class Setting(NamedTuple):
    drafter: str
    length: int
    drafting: DraftSettings


def settings_of(drafts: DrafterChoice) -> list[Setting]:
    """Plain decoding comes first. The lengths in the flags are the longest that are tried."""
    most = drafts.drafting
    none = replace(most, ngram=0, model=0, tunes=False)

    def up_to(lengths: tuple[int, ...], longest: int) -> list[int]:
        return sorted({min(length, longest) for length in lengths} - {0})

    fixed = [Setting(NGRAM, n, replace(none, ngram=n)) for n in up_to(_NGRAM_LENGTHS, most.ngram)]
    fixed += [Setting(drafts.kind or "", n, replace(none, model=n)) for n in up_to(_MODEL_LENGTHS, most.model)]
    tuned = [Setting(AUTO, max(most.ngram, most.model), most)] if most.tunes else []
    return [Setting("none", 0, none), *fixed, *tuned]


def measure_drafts(
    loaded: LoadedModels, requests: dict[str, Request], settings: list[Setting], rounds: int, added_bytes: int
) -> list[dict[str, Any]]:
    """Each round runs every setting, in a new order. Every run starts as a new process would."""
    rows, order = [], random.Random(0)
    with progress_bar("timing drafts", len(requests) * len(settings) * rounds, "run") as bar:
        for name, request in requests.items():
            runs = {setting: list[Stats]() for setting in settings}
            texts: dict[tuple[int, ...], Setting] = {}  # each text, and the first setting that produced it
            for setting in (each for _ in range(rounds) for each in order.sample(settings, len(settings))):
                *events, finished = loaded.generate(Job(request, setting.drafting, is_fresh=True))
                assert isinstance(finished, Finished)
                tokens = tuple(event.id for event in events if isinstance(event, Token))
                texts.setdefault(tokens, setting)
                runs[setting].append(finished.stats)
                bar.update()
                if len(texts) > 1:
                    first, second = (_flags(each.drafter, each.length) for each in texts.values())
                    raise RunFailure(
                        f"The text changed between a run with `{first}` and a run with `{second}`, which is a fault. "
                        "Run `longdraft doctor` with the same model and prompt to find the cause."
                    )
            if len(tokens) < 2:
                note(
                    f"drafts are not timed on {name!r}, because the reply is under 2 tokens; --ignore-eos lengthens it"
                )
                continue
            for setting, own in runs.items():
                row = {"prompt": name, "drafter": setting.drafter, "length": setting.length}
                row |= _compared(own, runs[settings[0]], len(tokens) - 1)
                rows.append(row | {"added_bytes": added_bytes * bool(setting.drafting.model)})
    return rows


def _compared(own: list[Stats], plain: list[Stats], tokens: int) -> dict[str, Any]:
    pairs = list(zip(own, plain, strict=True))
    return {
        "tokens_per_second": figure(tokens / stats.generate_seconds for stats in own),
        "speed_up": figure(before.generate_seconds / stats.generate_seconds for stats, before in pairs),
        "accepted_length": statistics.median(tokens / stats.steps for stats in own),
        "added_prompt_seconds": statistics.median(a.prompt_seconds - b.prompt_seconds for a, b in pairs),
    }


def recommendation(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """The best over all prompts. `auto` wins a near tie, since it also suits text that was not tried."""
    gains: dict[tuple[str, int], list[float]] = {}
    for row in rows:
        gains.setdefault((row["drafter"], row["length"]), []).append(row["speed_up"]["median"])
    means = {setting: statistics.geometric_mean(values) for setting, values in gains.items()}
    drafter, length = best = max(means, key=lambda setting: means[setting] * (1.05 if setting[0] == AUTO else 1))
    return {"flags": _flags(drafter, length), "speed_up": means[best]}


def _flags(drafter: str, length: int) -> str:
    if drafter in (AUTO, "none"):
        return f"--spec-type {drafter}"
    return f"--spec-type {drafter} --spec-draft-n-max {length}"

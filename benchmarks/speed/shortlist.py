"""How many guesses the reduced draft vocabulary (the shortlist) loses, on code and in several scripts.

    python -m benchmarks.speed.shortlist MODEL.gguf

The model is its own drafter, and needs a vocabulary of 100,000 tokens or more. With the whole vocabulary every guess
would be right, so each rejected guess is the shortlist's loss. The table gives tokens per step, which are at most 4.
"""

import statistics
from dataclasses import replace
from pathlib import Path
from unittest import mock

import typer

from benchmarks.common.drafted_model import load_with_drafter, seeded_request
from longdraft.runtime.bench.prompts import PROMPTS
from longdraft.runtime.chat.chat_input import ChatInput
from longdraft.runtime.engine.shortlist import Shortlist
from longdraft.runtime.generation.events import Finished
from longdraft.runtime.worker.job import Job
from longdraft.runtime.worker.loaded_models import LoadedModels

_DRAFT_LENGTH = 3
_PROMPTS = {
    "English": PROMPTS["prose"],
    "code": PROMPTS["code"],
    "German": "Erkläre ausführlich, warum es Ebbe und Flut gibt.",
    "Russian": "Подробно объясни, почему бывают приливы и отливы.",
    "Arabic": "اشرح بالتفصيل لماذا يحدث المد والجزر.",
    "Chinese": "请详细解释为什么会有潮汐。",
}


def _measure(loaded: LoadedModels, job: Job, is_forced: bool) -> tuple[float, float]:
    """The share of the drafts that used the shortlist, and the tokens per step."""
    choices, covers = list[bool](), Shortlist.covers

    def recorded(shortlist: Shortlist, texts: list[list[int]]) -> bool:
        choices.append(is_forced or covers(shortlist, texts))
        return choices[-1]

    with mock.patch.object(Shortlist, "covers", recorded):
        *_, finished = loaded.generate(job)
    assert isinstance(finished, Finished)
    return statistics.mean(choices), 1 + finished.stats.accepted / finished.stats.steps


def main(model: Path, tokens: int = 200) -> None:
    engine, loaded = load_with_drafter(model, model)
    drafting = replace(engine.drafts.drafting, ngram=0, model=_DRAFT_LENGTH, tunes=False, min_probability=0)
    print("| text | drafts that used the shortlist | tokens per step | if all drafts use it |")
    print("|---" * 4 + "|")
    for name, prompt in _PROMPTS.items():
        # /no_think keeps SmolLM3 and Qwen3 from thinking in English.
        question = ChatInput([{"role": "system", "content": "/no_think"}, {"role": "user", "content": prompt}])
        request = seeded_request(engine, question, tokens)
        job = Job(request, drafting, is_fresh=True)
        share, per_step = _measure(loaded, job, is_forced=False)
        _, per_step_if_forced = _measure(loaded, job, is_forced=True)
        print(f"| {name} | {share:.0%} | {per_step:.2f} | {per_step_if_forced:.2f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)

"""`longdraft run --samples`: several replies to one prompt, and a vote among them."""

import json
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import typer

from longdraft.cli.flags.groups import OutputFlags, StrictFlags
from longdraft.cli.process import on_ctrl_c
from longdraft.cli.terminal.messages import FAILED, INTERRUPTED, say, write
from longdraft.cli.terminal.screen import Screen
from longdraft.runtime.batch.feeder import SlotFeeder
from longdraft.runtime.batch.items import Item
from longdraft.runtime.batch.samples import Sample
from longdraft.runtime.chat.reply_parser import Text
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.progress_bars import progress_bar
from longdraft.runtime.requests.vote import Vote, with_samples
from longdraft.runtime.wording import counted
from longdraft.runtime.worker.job import Job


def sampled_replies(
    engine: LLMEngine, job: Job, parsing: ParseSettings, count: int, vote: Vote | None
) -> list[dict[str, Any]]:
    """With a vote, only the first samples that settle it. After Ctrl-C, all that had begun."""
    requests = [job.request.sample(index) for index in range(count)]
    collectors = [engine.collector(request, parsing) for request in requests]

    def samples(*_: object) -> Iterator[Sample]:
        for index, collector in enumerate(collectors):
            cache = None if index else job.prompt_cache
            yield Sample(replace(job, request=collector.request, prompt_cache=cache), collector, vote=vote)

    feeder = SlotFeeder(engine, samples, partial(next, iter([Item(1, 1, {})]), None))
    with progress_bar("sampling", None, " tokens") as bar, on_ctrl_c(engine.executor.interrupt):
        feeder.on_tokens = bar.update
        with suppress(KeyboardInterrupt):
            answer = next(feeder.in_order())
            if answer.error:
                raise answer.error
            return answer.replies
    if not (replies := [each.fields() for each in collectors if each.finished and each.tokens]):
        raise KeyboardInterrupt
    return replies


def print_samples(
    replies: list[dict[str, Any]], vote: Vote | None, output: OutputFlags, strictness: StrictFlags, more: dict[str, Any]
) -> None:
    """`more` has further fields for the JSON. Text shows every answer, or after a vote the first that won."""
    fields = with_samples(replies, vote)
    if output.json or output.jsonl:
        write(json.dumps(({"type": "summary"} if output.jsonl else {}) | fields | more) + "\n")
    else:
        shown = [replies[fields["vote"]["sample"] or 0]] if vote else replies
        with closing(Screen(lambda: None)) as screen:
            screen.show(Text("answer", "\n\n".join(reply["text"] for reply in shown)))
    figures = [counted(len(replies), "sample"), f"{sum(len(reply['tokens']) for reply in replies)} generated"]
    figures.append(f"seed {fields['seed']}")
    if vote:
        counts = ", ".join(f"{answer!r:.60} {count}" for answer, count in fields["vote"]["counts"].items())
        figures.append(f"votes: {counts or 'none, since no answer matches --vote'}")
    say(" | ".join(figures))
    if any(reply["stop_reason"] == "interrupt" for reply in replies):
        raise typer.Exit(INTERRUPTED)
    if strictness.strict and not all(reply.get("valid", True) for reply in replies):
        raise typer.Exit(FAILED)

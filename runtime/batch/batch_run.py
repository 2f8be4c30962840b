"""What a batch has done and has left to do, and the record of each item.

A sample has a run file until its item's record is written, so it too survives a crash.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.identity import changed_note
from longdraft.gguf_loader.progress import note, note_once
from longdraft.runtime.batch.feeder import Answer
from longdraft.runtime.batch.items import Item, digest
from longdraft.runtime.batch.openai_lines import error_record
from longdraft.runtime.batch.results import Done, EarlierReply, Results, filled_context
from longdraft.runtime.batch.samples import SETTINGS_VERSION, Defaults, Sample, Samples
from longdraft.runtime.batch.saved_samples import SavedSamples
from longdraft.runtime.batch.unfinished import Unfinished
from longdraft.runtime.chat.template import date_for
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.options import GenerateOptions, fixed_date
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.requests.openai_format import Completion
from longdraft.runtime.requests.vote import Vote, with_samples
from longdraft.runtime.storage.files import SYNC_SECONDS
from longdraft.runtime.wording import counted
from longdraft.runtime.worker.job import PromptCache


class BatchRun:
    def __init__(
        self,
        engine: LLMEngine,
        defaults: Defaults,
        output: Results | Callable[[dict[str, Any]], None],
        cache: PromptCache | None,
    ) -> None:
        """If `output` is a function, it gets each record, and nothing is kept for going on."""
        self._engine = engine
        self._results = results = output if isinstance(output, Results) else None
        self._write = output.add if isinstance(output, Results) else output
        self._cache = cache
        self.unfinished = Unfinished(results.path) if results else None
        self._to_drop: list[str] = []  # the keys of items whose run files go once their results are on the disk
        self._synced = time.monotonic()
        given = replace(defaults.options, date=defaults.options.date or fixed_date())
        self.seed = given.seeded().seed
        self.date = date_for(engine.builder(defaults.template).templates, given.date or datetime.now())
        if results and self.unfinished:
            self._join_earlier_work(results, self.unfinished, given)
        date = datetime.fromisoformat(self.date) if self.date else None
        self.defaults = replace(defaults, options=replace(given, seed=self.seed, date=date))
        self._samples = Samples(engine, self.defaults)
        self._saved = self.unfinished and SavedSamples(engine, self._samples, self.unfinished.journal)

    def _join_earlier_work(self, results: Results, unfinished: Unfinished, given: GenerateOptions) -> None:
        """Unless they are given, the seed and the date are the earlier run's."""
        for key, begun in list(unfinished.origins.items()):  # a process may have stopped before it removed them
            done = results.done(key)
            if done and done.filled_context is None and done.origin.get("settings") == begun.get("settings"):
                unfinished.drop(key)
        takes_their_seed, takes_their_date = given.seed < 0, given.date is None
        for place, origins in (results.path, results.origins()), (unfinished.folder, unfinished.origins.values()):
            for origin in origins:
                if takes_their_seed:
                    self.seed, takes_their_seed = origin["seed"], False
                if self.date and takes_their_date and "template_date" in origin:
                    self.date, takes_their_date = origin["template_date"], False
                earlier = origin | {"date": self.date and origin.get("template_date", self.date)}
                for name, now in ("model", self._engine.identity), ("seed", self.seed), ("date", self.date):
                    if earlier[name] != now:
                        raise BadInput(f"{place} was begun with another {name}. Use that one, or give -o another file.")
                if origin.get("stamp") not in (None, self._engine.stamp):
                    note_once(changed_note("since the batch was begun, the model's file"))

    def check_earlier_work(self, items: Iterable[Item]) -> None:
        """Refuse a prompt that has changed since it was answered or begun."""
        if not (self._results and self.unfinished):
            return
        if not (self._results.has_earlier_results or self.unfinished.origins):
            return
        stale = 0
        for item in items:
            done = self._results.done(item.key)
            earlier = done.origin if done else self.unfinished.origins.get(item.key)
            if item.fault or earlier is None:
                continue
            origin = self._samples.origin(item)
            if origin["prompt"] != earlier.get("prompt"):
                raise BadInput(
                    f"The prompt of id {item.key:.80} has changed since {self._results.path} was begun. "
                    "Give it a new id, or give -o another file."
                )
            if (
                done
                and earlier.get("settings_version") == SETTINGS_VERSION
                and earlier["settings"] != origin["settings"]
                and not self._replies_to_extend(item, done)
            ):
                stale += 1
        if stale:
            note(
                f"{counted(stale, 'finished item')} had other settings; to redo one, delete its line of the results. "
                "--extend goes on with those that differ only by a smaller -n or fewer samples"
            )

    def remaining(self, items: Iterable[Item], context: int) -> Iterator[Item]:
        """Those that have no result, one that a shorter context cut off, or one that is to be extended."""
        for item in items:
            done = self._earlier_result(item)
            earlier = self._replies_to_extend(item, done) if done else ()
            if earlier:
                yield replace(item, earlier=earlier)
            elif not done or (done.filled_context is not None and done.filled_context < context):
                yield item

    def reopen(self, left: Iterable[Item]) -> int:
        """Make room for the results of these items, and return their number."""
        count, redone = 0, set[str]()
        for item in left:
            count += 1
            if self._earlier_result(item) and not item.earlier:
                redone.add(item.key)
        if self._results:
            self._results.reopen(redone)
        return count

    def _earlier_result(self, item: Item) -> Done | None:
        return self._results.done(item.key) if self._results and not item.fault else None

    def _replies_to_extend(self, item: Item, done: Done) -> tuple[EarlierReply, ...]:
        """There are some only if the item now asks for more, and for nothing less."""
        earlier = self._results.earlier_replies(item.key) if self._results else ()
        if not earlier or done.origin.get("fixed_settings") != self._samples.origin(item)["fixed_settings"]:
            return ()
        options, samples_before = item.options(self.defaults.options), done.origin["samples"]
        limit = math.inf if options.max_tokens is None else options.max_tokens
        if options.samples < samples_before or any(len(each.tokens) > limit for each in earlier):
            return ()
        is_longer = any(each.was_cut_off and len(each.tokens) < limit for each in earlier)
        return earlier if is_longer or options.samples > samples_before else ()

    def samples(self, item: Item, related: list[ReplyCollector]) -> Iterator[Sample]:
        for sample in (self._saved or self._samples).of(item, related):
            cache, self._cache = self._cache, None  # later jobs find its tokens in the caches
            state = sample.run_file.state_path if sample.run_file else None
            job = replace(sample.job, prompt_cache=cache, state=state, uses_disk_cache=item.uses_disk_cache)
            yield sample._replace(job=job)

    def write(self, answer: Answer) -> None:
        item, origin = answer.item, self._samples.origin(answer.item) | {"stamp": self._engine.stamp} | answer.place
        if answer.error:
            self._write_error(item, answer.error, origin)
            return
        self._write(_labelled(item, self._record(item, answer.replies, origin)))
        # Only an item that failed, or that filled the context, can go on from its run files.
        if self.unfinished and filled_context(answer.replies) is None:
            self._to_drop.append(item.key)
        self.sync_if_due()

    def sync_if_due(self) -> None:
        """A sync for each result would hold up the worker on a busy disk."""
        if time.monotonic() - self._synced > SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        if self._results and self.unfinished:
            self._results.sync()
            while self._to_drop:
                self.unfinished.drop(self._to_drop.pop())
            self.unfinished.sync()
        self._synced = time.monotonic()

    def _write_error(self, item: Item, error: Exception, origin: dict[str, Any]) -> None:
        if item.openai:
            record = error_record(self._record_id(item), item.id, item.line, error)
        else:
            record = {"id": item.id, "line": item.line, "error": str(error)}
        self._write(_labelled(item, record | {"batch": origin}))

    def _record(self, item: Item, replies: list[dict[str, Any]], origin: dict[str, Any]) -> dict[str, Any]:
        options = item.options(self.defaults.options)
        vote = Vote.of(options)
        if not item.openai:
            has_samples = "n" in item.fields or options.samples > 1 or vote
            return {"id": item.id} | (with_samples(replies, vote) if has_samples else replies[0]) | {"batch": origin}
        model, piece = self._engine.target.file.path.name, self._engine.tokenizer.piece
        answer = item.openai.answer(item.id, Completion(self._record_id(item), model, replies, piece))
        if vote:
            answer["vote"] = vote.fields([reply["text"] for reply in replies])
        return answer | {"batch": origin | {"filled_context": filled_context(replies)}}

    def _record_id(self, item: Item) -> str:
        return digest([self.seed, item.id, item.line if item.fault else item.sweep.values or None])


def _labelled(item: Item, record: dict[str, Any]) -> dict[str, Any]:
    labels = {"sweep": item.sweep.values, "columns": item.columns}
    return record | {name: label for name, label in labels.items() if label}

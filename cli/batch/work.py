"""What a batch has done and has left to do, and the record of each item.

A sample has a run file until its item's record is written, so it too survives a crash.
"""

import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from cli.batch.answering import Answer
from cli.batch.items import Item, digest
from cli.batch.openai_lines import error_record
from cli.batch.samples import Defaults, Sample, Samples
from cli.batch.unfinished import Unfinished
from cli.cache_flags import cache_choice
from cli.messages import note, write
from cli.prepared import Prepared
from cli.request import with_seed
from cli.saving import compared, make_header
from cli.tables import counted
from gguf_loader.errors import BadInput
from runtime.chat.openai_format import Completion
from runtime.runs.job import PromptCache
from runtime.runs.results import VERSION, Done, Results, filled_context
from runtime.runs.run_file import Header, RunFile


class Work:
    def __init__(
        self, prepared: Prepared, defaults: Defaults, results: Results | None, cache: PromptCache | None
    ) -> None:
        """With no `results`, records go to standard output, and nothing is kept for going on."""
        self._prepared = prepared
        self._defaults = defaults
        self._results = results
        self._cache = cache
        self._unfinished = Unfinished(results.path) if results else None
        self.seed = with_seed(defaults.sampling, defaults.shared).seed
        if results and self._unfinished:
            self._join_earlier_work(results, self._unfinished)
        self._samples = Samples(prepared, defaults, self.seed)
        groups = defaults.prompt, defaults.stop, replace(defaults.sampling, seed=-1)
        self._changed_flags = [_changed_fields(group) for group in groups]
        self._cache_types = cache_choice(prepared.flags.memory)

    def _join_earlier_work(self, results: Results, unfinished: Unfinished) -> None:
        for key in list(unfinished.origins):  # a process may have stopped between the result and the removal
            if (done := results.done(key)) and done.filled_context is None:
                unfinished.drop(key)
        takes_their_seed = self.seed != self._defaults.sampling.seed  # no seed was given
        for place, origins in (results.path, results.origins()), (unfinished.folder, unfinished.origins.values()):
            for origin in origins:
                if takes_their_seed:
                    self.seed, takes_their_seed = origin["seed"], False
                for name, now in ("model", self._prepared.identity), ("seed", self.seed):
                    if origin[name] != now:
                        raise BadInput(f"{place} was begun with another {name}. Use that one, or give -o another file.")

    def check_earlier_work(self, items: Iterable[Item]) -> None:
        """Refuse a prompt that has changed since it was answered or begun."""
        if not (self._results and self._unfinished):
            return
        if not (self._results.has_earlier_results or self._unfinished.origins):
            return
        stale = 0
        for item in items:
            done = self._results.done(item.key)
            earlier = done.origin if done else self._unfinished.origins.get(item.key)
            if item.fault or earlier is None:
                continue
            origin = self._origin(item)
            if origin["prompt"] != earlier.get("prompt"):
                raise BadInput(
                    f"The prompt of id {item.key:.80} has changed since {self._results.path} was begun. "
                    "Give it a new id, or give -o another file."
                )
            if done and earlier.get("settings") != origin["settings"]:
                stale += 1
        if stale:
            note(f"{counted(stale, 'finished item')} had other settings; to redo one, delete its line of the results")

    def remaining(self, items: Iterable[Item], context: int) -> Iterator[Item]:
        """Those that have no result, or one that a shorter context cut off."""
        return (item for item in items if not self._is_done(item, context))

    def reopen(self, left: Iterable[Item]) -> int:
        """Make room for the results of these items, and return their number."""
        count, redone = 0, set[str]()
        for item in left:
            count += 1
            if self._earlier_result(item):
                redone.add(item.key)
        if self._results:
            self._results.reopen(redone)
        return count

    def _earlier_result(self, item: Item) -> Done | None:
        return self._results.done(item.key) if self._results and not item.fault else None

    def _is_done(self, item: Item, context: int) -> bool:
        if not (done := self._earlier_result(item)):
            return False
        return done.filled_context is None or done.filled_context >= context

    def _origin(self, item: Item) -> dict[str, Any]:
        defaults, cache = self._defaults, self._cache_types
        # These join the hash only when they are set, so results that were stored without them keep their hash.
        extras = (
            defaults.logprobs,
            item.openai and asdict(item.openai),
            item.fields.get("n"),
            item.fields.get("logprobs"),
            None if cache.exact_tail is None else {"exact tail": cache.exact_tail},
        )
        others = [each for each in extras if each is not None]
        settings = digest([item.fields, self._changed_flags, cache.key_type, cache.value_type, *others])
        own = {"prompt": item.asked(defaults.shared), "settings": settings}
        return {"version": VERSION, "seed": self.seed, "model": self._prepared.identity} | own

    def samples(self, item: Item) -> Iterator[Sample]:
        """Each opens its run file as it is taken."""
        for index, sample in enumerate(self._samples.of(item)):
            cache, self._cache = self._cache, None  # later jobs find its tokens in the caches
            if self._unfinished:
                sample = self._with_run_file(sample, item, self._unfinished.path(item.key, index))
            yield sample._replace(job=replace(sample.job, prompt_cache=cache))

    def write(self, answer: Answer) -> None:
        item, origin = answer.item, self._origin(answer.item) | answer.place
        if answer.error:
            self._write_error(item, answer.error, origin)
            return
        self._write(self._record(item, answer.replies, origin))
        # Only an item that failed, or that filled the context, can go on from its run files.
        if not self._unfinished or filled_context(answer.replies) is not None:
            return
        if not answer.place or item.key in self._unfinished.origins:  # a replica makes no run files
            self.sync()
            self._unfinished.drop(item.key)

    def sync(self) -> None:
        if self._results:
            self._results.sync()

    def _write_error(self, item: Item, error: Exception, origin: dict[str, Any]) -> None:
        if item.openai:
            self._write(error_record(self._record_id(item), item.id, item.line, error) | {"batch": origin})
        else:
            self._write({"id": item.id, "line": item.line, "error": str(error), "batch": origin})

    def _record(self, item: Item, replies: list[dict[str, Any]], origin: dict[str, Any]) -> dict[str, Any]:
        if not item.openai:
            samples = {"samples": replies} if "n" in item.fields else {}
            return {"id": item.id} | replies[0] | samples | {"batch": origin}
        model, piece = self._prepared.target.file.path.name, self._prepared.tokenizer.piece
        answer = item.openai.answer(item.id, Completion(self._record_id(item), model, replies, piece))
        return answer | {"batch": origin | {"filled_context": filled_context(replies)}}

    def _record_id(self, item: Item) -> str:
        return digest([self.seed, item.id, item.line if item.fault else None])

    def _write(self, record: dict[str, Any]) -> None:
        if self._results:
            self._results.add(record)
        else:
            with tqdm.external_write_mode(sys.stdout, nolock=True):  # a progress bar is drawn again below the line
                write(json.dumps(record) + "\n")

    def _with_run_file(self, sample: Sample, item: Item, path: Path) -> Sample:
        origin = self._origin(item) | {"key": item.key, "template": self._samples.template_hash(item)}
        run_file = _run_file(path, item, make_header(self._prepared, sample.job.request, sample.parsing, origin))
        request = run_file.header.request
        done = tuple(run_file.tokens[: request.max_tokens])
        try:
            request.check(self._prepared.context, len(done))
        except BadInput:
            run_file.close()
            raise
        sample = self._samples.for_request(request, sample.parsing)
        return sample._replace(job=replace(sample.job, done=done, state=run_file.state_path), run_file=run_file)


def _changed_fields(flags: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(flags).items() if value not in (getattr(type(flags), name), [])}


def _run_file(path: Path, item: Item, header: Header) -> RunFile:
    """The one that was begun, if nothing but its limit and its speed has changed."""

    def deciding(of: Header) -> tuple[object, ...]:
        # A schema's grammar follows from the schema, and some run files hold none.
        grammar = of.request.grammar if of.request.schema is None else None
        return (
            replace(of.request, prompt=[], max_tokens=None, grammar=grammar),
            of.flags.get("-ctk"),
            of.flags.get("-ctv"),
        )

    if path.exists():
        record = RunFile.open(path)
        stored, now = ((each.batch or {}).get("template") for each in (record.header, header))
        if deciding(record.header) == deciding(header) and stored in (now, None):  # older run files have none
            request = replace(record.header.request, max_tokens=header.request.max_tokens)
            record.go_on(compared(replace(header, request=request), record.header))
            return record
        note(f"id {item.key:.80} was begun with other settings, so its {len(record.tokens):,} tokens are made again")
        record.close()
        record.drop_state()
        path.unlink()
    return RunFile.create(path, header)

"""What a batch has done and has left to do, and the job and the record of each item.

A sample has a run file until its item's record is written, so it too survives a crash.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from cli.batch.items import Item, digest
from cli.batch.openai_lines import error_record
from cli.batch.unfinished import Unfinished
from cli.cache_flags import cache_choice
from cli.flags import PromptFlags, SamplingFlags, StopFlags
from cli.json_options import sample_count, spelling_on
from cli.messages import note, write
from cli.prepared import Prepared
from cli.reply import Reply
from cli.request import FlagRequests, with_seed
from cli.saving import compared, make_header
from gguf_loader.errors import BadInput
from runtime.chat.chat_input import ChatInput
from runtime.chat.openai_format import Completion
from runtime.chat.transcript import ParseSettings
from runtime.options import SEEDS
from runtime.request import Request
from runtime.runs.job import Job, PromptCache
from runtime.runs.results import VERSION, Results, filled_context
from runtime.runs.run_file import Header, RunFile


@dataclass(frozen=True)
class Defaults:
    shared: ChatInput
    prompt: PromptFlags
    stop: StopFlags
    sampling: SamplingFlags
    logprobs: int | None


class Sample(NamedTuple):
    """One reply that is ready to be submitted."""

    job: Job
    reply: Reply
    run_file: RunFile | None


class Work:
    def __init__(
        self, prepared: Prepared, defaults: Defaults, results: Results | None, cache: PromptCache | None
    ) -> None:
        """With no `results`, records go to standard output, and nothing is kept for going on."""
        self._prepared = prepared
        self._defaults = defaults
        self._results = results
        self._cache = cache
        self._done = results.done if results else {}
        self._unfinished = Unfinished(results.path) if results else None
        self._requests = FlagRequests(prepared, defaults.prompt, defaults.logprobs, defaults.shared)
        self._requests.sampling(defaults.sampling, defaults.stop)  # this refuses bad flags before any item does
        self.seed = with_seed(defaults.sampling, defaults.shared).seed
        if results and self._unfinished:
            self._join_earlier_work(results, self._unfinished)
        self._options = self._requests.options(defaults.stop, replace(defaults.sampling, seed=self.seed))

    def _join_earlier_work(self, results: Results, unfinished: Unfinished) -> None:
        for key, done in results.done.items():  # a process may have stopped between the result and the removal
            if key in unfinished.origins and done.filled_context is None:
                unfinished.drop(key)
        earlier = [(results.path, done.origin) for done in results.done.values()]
        earlier += [(unfinished.folder, origin) for origin in unfinished.origins.values()]
        if earlier and self.seed != self._defaults.sampling.seed:  # no seed was given
            self.seed = earlier[0][1]["seed"]
        for name, now in (("model", self._prepared.identity), ("seed", self.seed)):
            if place := next((place for place, origin in earlier if origin[name] != now), None):
                raise BadInput(f"{place} was begun with another {name}. Use that one, or give -o another file.")

    def check_earlier_work(self, items: Iterable[Item]) -> None:
        """Refuse a prompt that has changed since it was answered or begun."""
        if not (self._results and self._unfinished):
            return
        stale = 0
        for item in items:
            done = self._done.get(item.key)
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
            note(f"{stale} finished items were made with other settings; delete their lines to make them again")

    def remaining(self, items: Iterable[Item], context: int) -> Iterator[Item]:
        """Those that have no result, or one that a shorter context cut off."""
        return (item for item in items if not self._is_done(item, context))

    def reopen(self, left: Iterable[Item]) -> None:
        if self._results:
            self._results.reopen({item.key for item in left if not item.fault and item.key in self._done})

    def _is_done(self, item: Item, context: int) -> bool:
        if item.fault or not (done := self._done.get(item.key)):
            return False
        return done.filled_context is None or done.filled_context >= context

    def _origin(self, item: Item) -> dict[str, Any]:
        defaults, cache = self._defaults, cache_choice(self._prepared.flags.memory)
        groups = defaults.prompt, defaults.stop, replace(defaults.sampling, seed=-1)
        flags = [{k: v for k, v in asdict(group).items() if v not in (getattr(type(group), k), [])} for group in groups]
        # These join the hash only when they are set, so results that were stored without them keep their hash.
        extras = (
            defaults.logprobs,
            item.openai and asdict(item.openai),
            item.fields.get("n"),
            item.fields.get("logprobs"),
            None if cache.exact_tail is None else {"exact tail": cache.exact_tail},
        )
        others = [each for each in extras if each is not None]
        settings = digest([item.fields, flags, cache.key_type, cache.value_type, *others])
        own = {"prompt": item.asked(defaults.shared), "settings": settings}
        return {"version": VERSION, "seed": self.seed, "model": self._prepared.identity} | own

    def samples(self, item: Item) -> Iterator[Sample]:
        """Each opens its run file as it is taken. Every sample after the first finds the prompt in the caches."""
        question, options = item.question(self._defaults.shared), item.options(self._options)
        first, parsing = self._requests.builder.build(question, options, spelling_on(item.fields))
        first.check(self._prepared.context)
        for index in range(sample_count(item.fields)):
            seed = (first.sampling.seed + index) % SEEDS
            yield self._sample(item, index, replace(first, sampling=replace(first.sampling, seed=seed)), parsing)

    def write_answer(self, item: Item, replies: list[dict[str, Any]]) -> None:
        self._write(self._record(item, replies, self._origin(item)))
        # Only an item that failed, or that filled the context, can go on from its run files.
        if self._unfinished and filled_context(replies) is None:
            self._unfinished.drop(item.key)

    def write_error(self, item: Item, error: Exception) -> None:
        origin = self._origin(item)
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
            write(json.dumps(record) + "\n")

    def _template_hash(self, item: Item) -> str:
        """Of what the chat template is, and what it is given besides the messages."""
        options = item.options(self._options)
        return digest(
            [self._requests.template, options.template_variables, options.enable_thinking, options.reasoning_effort]
        )

    def _sample(self, item: Item, index: int, request: Request, parsing: ParseSettings) -> Sample:
        prepared, run_file = self._prepared, None
        job = Job(request, prepared.drafts.drafting, prompt_cache=self._cache, resumable=("interrupt",))
        self._cache = None  # later jobs find its tokens in the caches
        if self._unfinished:
            origin = self._origin(item) | {"key": item.key, "template": self._template_hash(item)}
            header = make_header(prepared, request, parsing, origin)
            run_file = _run_file(self._unfinished.path(item.key, index), item, header)
            request = run_file.header.request
            job = replace(job, request=request, done=tuple(run_file.tokens[: request.max_tokens]))
            job = replace(job, state=run_file.state_path)
            try:
                request.check(prepared.context, len(job.done))
            except BadInput:
                run_file.close()
                raise
        return Sample(job, Reply(request, parsing, prepared.tokenizer.piece, None), run_file)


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

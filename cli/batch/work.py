"""Works through a batch. An item has a run file until it is finished, so it too survives a crash."""

import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from cli.batch.items import Item, digest
from cli.batch.line_options import sample_count, spelling_on
from cli.batch.openai_lines import error_record
from cli.batch.unfinished import Unfinished
from cli.flags import PromptFlags, SamplingFlags, StopFlags
from cli.messages import note, write
from cli.prepared import Prepared
from cli.reply import Reply
from cli.request import FlagRequests, with_seed
from cli.saving import compared, make_header
from gguf_loader.errors import BadInput
from runtime.chat.chat_input import ChatInput
from runtime.chat.openai_format import Completion
from runtime.chat.transcript import ReplyFormat
from runtime.errors import RunFailure
from runtime.generation.events import StopReason
from runtime.options import SEEDS
from runtime.request import Request, shared_length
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


class Outcome(NamedTuple):
    stop_reasons: list[StopReason]  # of each sample
    error: str | None = None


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
        self._asked: dict[int, tuple[Request, ReplyFormat]] = {}
        self._requests = FlagRequests(prepared, defaults.prompt, defaults.logprobs)
        self._requests.sampling(defaults.sampling, defaults.stop)  # this refuses bad flags before any item does
        self.seed = with_seed(defaults.sampling).seed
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

    def remaining(self, items: list[Item]) -> list[Item]:
        """Those that have no result, or one that a shorter context cut off."""
        if not (self._results and self._unfinished):
            return items
        done = {key: each.origin for key, each in self._done.items()}
        earlier = self._unfinished.origins | done
        known = [(item, self._origin(item)) for item in items if item.key in earlier and not item.fault]
        for item, origin in known:
            if origin["prompt"] != earlier[item.key].get("prompt"):
                raise BadInput(
                    f"The prompt of id {item.key:.80} has changed since {self._results.path} was begun. "
                    "Give it a new id, or give -o another file."
                )
        if stale := sum(item.key in done and done[item.key].get("settings") != now["settings"] for item, now in known):
            note(f"{stale} finished items were made with other settings; delete their lines to make them again")
        return [item for item in items if not self.is_done(item, self._prepared.longest)]

    def is_done(self, item: Item, context: int) -> bool:
        if item.fault or not (done := self._done.get(item.key)):
            return False
        return done.filled_context is None or done.filled_context >= context

    def _origin(self, item: Item) -> dict[str, Any]:
        defaults, memory = self._defaults, self._prepared.flags.memory
        groups = defaults.prompt, defaults.stop, replace(defaults.sampling, seed=-1)
        flags = [{k: v for k, v in asdict(group).items() if v not in (getattr(type(group), k), [])} for group in groups]
        # These join the hash only when they are set, so results that were stored without them keep their hash.
        extras = (
            defaults.logprobs,
            item.openai and asdict(item.openai),
            item.fields.get("n"),
            item.fields.get("logprobs"),
        )
        others = [each for each in extras if each is not None]
        settings = digest([item.fields, flags, memory.key_type, memory.value_type, *others])
        own = {"prompt": item.asked(defaults.shared), "settings": settings}
        return {"version": VERSION, "seed": self.seed, "model": self._prepared.identity} | own

    def _ask(self, item: Item) -> tuple[Request, ReplyFormat]:
        if item.line not in self._asked:
            question, options = item.question(self._defaults.shared), item.options(self._options)
            self._asked[item.line] = self._requests.builder.build(question, options, spelling_on(item.fields))
        return self._asked[item.line]

    def do(self, item: Item, following: Item | None) -> Outcome:
        """Answer an item, and write its record."""
        origin = self._origin(item)
        try:
            branch = self._branch(item, following)
            replies = [self._generate(item, sample, origin, branch) for sample in range(sample_count(item.fields))]
        except (BadInput, RunFailure) as error:
            if item.openai:
                self._write(error_record(self._record_id(item), item.id, item.line, error) | {"batch": origin})
            else:
                self._write({"id": item.id, "line": item.line, "error": str(error), "batch": origin})
            return Outcome([], str(error))
        finally:
            self._asked.pop(item.line, None)
        self._write(self._record(item, replies, origin))
        # Only an item that failed, or that filled the context, can go on from its run files.
        if self._unfinished and filled_context(replies) is None:
            self._unfinished.drop(item.key)
        return Outcome([reply["stop_reason"] for reply in replies])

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

    def _branch(self, item: Item, following: Item | None) -> int:
        try:
            return shared_length(self._ask(item)[0].prompt, self._ask(following)[0].prompt) if following else 0
        except BadInput:  # it is reported in its own turn
            return 0

    def _template_hash(self, item: Item) -> str:
        """Of what the chat template is, and what it is given besides the messages."""
        options = item.options(self._options)
        return digest(
            [self._requests.template, options.template_variables, options.enable_thinking, options.reasoning_effort]
        )

    def _generate(self, item: Item, sample: int, origin: dict[str, Any], branch: int) -> dict[str, Any]:
        """Every sample after the first finds the prompt in the caches."""
        (request, reading), prepared = self._ask(item), self._prepared
        request = replace(request, sampling=replace(request.sampling, seed=(request.sampling.seed + sample) % SEEDS))
        request.check(prepared.context)
        job = Job(request, prepared.drafts.drafting, branch=branch, prompt_cache=self._cache, resumable=("interrupt",))
        with ExitStack() as stack:
            if self._unfinished:
                header = make_header(
                    prepared, request, reading, origin | {"key": item.key, "template": self._template_hash(item)}
                )
                record = _run_file(self._unfinished.path(item.key, sample), item, header)
                stack.callback(record.close)
                request = record.header.request
                done = tuple(record.tokens[: request.max_tokens])
                request.check(prepared.context, len(done))
                events = record.recording(
                    prepared.events(replace(job, request=request, done=done, state=record.state_path))
                )
            else:
                events = prepared.events(job)
            self._cache = None
            reply = Reply(request, reading, prepared.tokenizer.piece, None)
            with prepared.interruptible():
                finished = reply.take(events)
        if finished.reason == "interrupt" or prepared.runner.was_interrupted:
            raise KeyboardInterrupt
        return reply.fields


def _run_file(path: Path, item: Item, header: Header) -> RunFile:
    """The one that was begun, if nothing but its limit and its speed has changed."""

    def deciding(of: Header) -> tuple[object, ...]:
        return replace(of.request, prompt=[], max_tokens=None), of.flags.get("-ctk"), of.flags.get("-ctv")

    if path.exists():
        record = RunFile.open(path)
        stored, now = ((each.batch or {}).get("template") for each in (record.header, header))
        if deciding(record.header) == deciding(header) and stored in (now, None):  # older run files have none
            request = replace(header.request, prompt=record.header.request.prompt)
            record.go_on(compared(replace(header, request=request), record.header))
            return record
        note(f"id {item.key:.80} was begun with other settings, so its {len(record.tokens):,} tokens are made again")
        record.close()
        record.drop_state()
        path.unlink()
    return RunFile.create(path, header)

"""Works through a batch. An item has a run file until it is finished, so it too survives a crash."""

from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from cli.batch.items import Item, digest
from cli.batch.unfinished import Unfinished
from cli.flags import PromptFlags, SamplingFlags, StopFlags
from cli.messages import note
from cli.prepared import Prepared
from cli.prompt import ChatInput
from cli.reply import Reply
from cli.request import RequestBuilder, with_seed
from cli.saving import compared, make_header
from gguf_loader.errors import BadInput
from runtime.chat.transcript import ReplyFormat
from runtime.errors import RunFailure
from runtime.request import Request, shared_length
from runtime.runs.job import Job, PromptCache
from runtime.runs.results import VERSION, Results
from runtime.runs.run_file import Header, RunFile


@dataclass(frozen=True)
class Defaults:
    shared: ChatInput
    prompt: PromptFlags
    stop: StopFlags
    sampling: SamplingFlags


class Work:
    def __init__(self, prepared: Prepared, defaults: Defaults, results: Results, cache: PromptCache | None) -> None:
        self._prepared, self._defaults, self._results, self._cache = prepared, defaults, results, cache
        self._request_builder, self._unfinished = RequestBuilder(prepared, defaults.prompt), Unfinished(results.path)
        self._request_builder.sampling(defaults.sampling, defaults.stop)
        for key, done in results.done.items():  # a process may have stopped between the result and the removal
            if key in self._unfinished.origins and done.filled_context is None:
                self._unfinished.drop(key)
        self._asked: dict[int, tuple[Request, ReplyFormat]] = {}
        earlier = [(results.path, done.origin) for done in results.done.values()]
        earlier += [(self._unfinished.folder, origin) for origin in self._unfinished.origins.values()]
        sampling = with_seed(defaults.sampling)
        self.seed = earlier[0][1]["seed"] if earlier and sampling is not defaults.sampling else sampling.seed
        for name, now in (("model", prepared.identity), ("seed", self.seed)):
            if place := next((place for place, origin in earlier if origin[name] != now), None):
                raise BadInput(f"{place} was begun with another {name}. Use that one, or give -o another file.")

    def remaining(self, items: list[Item]) -> list[Item]:
        """Those that have no result, or one that a shorter context cut off."""
        done = {key: each.origin for key, each in self._results.done.items()}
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
        if item.fault or not (done := self._results.done.get(item.key)):
            return False
        return done.filled_context is None or done.filled_context >= context

    def _origin(self, item: Item) -> dict[str, Any]:
        defaults, memory = self._defaults, self._prepared.flags.memory
        groups = defaults.prompt, defaults.stop, replace(defaults.sampling, seed=-1)
        flags = [{k: v for k, v in asdict(group).items() if v not in (getattr(type(group), k), [])} for group in groups]
        settings = digest([item.fields, flags, memory.key_type, memory.value_type])
        own = {"prompt": item.asked(defaults.shared), "settings": settings}
        return {"version": VERSION, "seed": self.seed, "model": self._prepared.identity} | own

    def _ask(self, item: Item) -> tuple[Request, ReplyFormat]:
        if item.line not in self._asked:
            defaults, question = self._defaults, item.question(self._defaults.shared)
            flags = item.settings(defaults.stop, replace(defaults.sampling, seed=self.seed), defaults.prompt.escape)
            self._asked[item.line] = self._request_builder.ask(question, *flags, item.fields.get("json_schema"))
        return self._asked[item.line]

    def do(self, item: Item, following: Item | None) -> dict[str, Any]:
        """Write its record, and return it."""
        origin = self._origin(item)
        try:
            fields = self._generate(item, origin, self._branch(item, following))
        except (BadInput, RunFailure) as error:
            fields = {"line": item.line, "error": str(error)}
        self._results.add({"id": item.id} | fields | {"batch": origin})
        self._asked.pop(item.line, None)
        # Only an item that failed, or that filled the context, can go on from its run file.
        if "error" not in fields and fields.get("stop_reason") != "context":
            self._unfinished.drop(item.key)
        return fields

    def _branch(self, item: Item, following: Item | None) -> int:
        try:
            return shared_length(self._ask(item)[0].prompt, self._ask(following)[0].prompt) if following else 0
        except BadInput:  # it is reported in its own turn
            return 0

    def _generate(self, item: Item, origin: dict[str, Any], branch: int) -> dict[str, Any]:
        (request, reading), prepared = self._ask(item), self._prepared
        request.check(prepared.context)
        with closing(
            self._run_file(item, make_header(prepared, request, reading, origin | {"key": item.key}))
        ) as record:
            request = record.header.request
            done = tuple(record.tokens[: request.max_tokens])
            request.check(prepared.context, len(done))
            job = Job(request, prepared.drafts.drafting, done, branch, prompt_cache=self._cache)
            events = prepared.events(replace(job, state=record.state_path, resumable=("interrupt",)))
            reply, self._cache = Reply(request, reading, None), None
            with prepared.interruptible():
                finished = reply.take(record.recording(events))
        if finished.reason == "interrupt" or prepared.runner.was_interrupted:
            raise KeyboardInterrupt
        return reply.fields

    def _run_file(self, item: Item, header: Header) -> RunFile:
        """The one that was begun, if nothing but its limit and its speed has changed."""

        def deciding(of: Header) -> tuple[object, ...]:
            return replace(of.request, prompt=[], max_tokens=None), of.flags.get("-ctk"), of.flags.get("-ctv")

        if item.key in self._unfinished.origins:
            record = RunFile.open(self._unfinished.path(item.key))
            if deciding(record.header) == deciding(header):
                request = replace(header.request, prompt=record.header.request.prompt)
                record.go_on(compared(replace(header, request=request), record.header))
                return record
            note(
                f"id {item.key:.80} was begun with other settings, so its {len(record.tokens):,} tokens are made again"
            )
            record.close()
            self._unfinished.drop(item.key)
        return RunFile.create(self._unfinished.path(item.key), header)

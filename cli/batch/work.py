"""Works through a batch. The item under way has a run file beside the output, so it too survives a crash."""

from contextlib import closing
from dataclasses import asdict, dataclass, replace
from typing import Any

from cli.batch.items import Item, digest
from cli.flags import PromptFlags, SamplingFlags, StopFlags
from cli.loadout import Loadout
from cli.messages import note
from cli.prompt import Question
from cli.reply import Reply
from cli.request import Asker, with_seed
from cli.saving import compared, make_header
from gguf_loader.errors import BadInput
from runtime.chat.transcript import Reading
from runtime.errors import RunFailure
from runtime.generation.request import Request, shared_length
from runtime.runs.job import Job, PromptCache
from runtime.runs.results import VERSION, Results
from runtime.runs.run_file import RunFile


@dataclass(frozen=True)
class Defaults:
    shared: Question
    prompt: PromptFlags
    stop: StopFlags
    sampling: SamplingFlags


class Work:
    def __init__(self, loadout: Loadout, defaults: Defaults, results: Results, cache: PromptCache | None) -> None:
        self._loadout, self._defaults, self._results, self._cache = loadout, defaults, results, cache
        self._asker, self._path = Asker(loadout, defaults.prompt), results.path.with_name(results.path.name + ".run")
        self._asker.sampling(defaults.sampling, defaults.stop)
        self._unfinished = self._open_unfinished()
        self._asked: dict[int, tuple[Request, Reading]] = {}
        earlier = [record["batch"] for record in results.done.values()]
        earlier += [self._unfinished.header.batch] if self._unfinished else []
        sampling = with_seed(defaults.sampling)
        self.seed = earlier[0]["seed"] if earlier and sampling is not defaults.sampling else sampling.seed
        for name, now in (("model", loadout.identity), ("seed", self.seed)):
            if any(each[name] != now for each in earlier):
                raise BadInput(f"{results.path} was begun with another {name}. Use that one, or give -o another file.")

    def _open_unfinished(self) -> RunFile | None:
        if not self._path.exists():
            return None
        with self._path.open("rb") as file:
            first = file.readline()
        if not first.endswith(b"\n") and b'{"format": "longdraft run"'.startswith(first.rstrip(b"\0")[:26]):
            self._path.unlink()  # the process stopped within the first line
            return None
        if not (run := RunFile.open(self._path)).header.batch:
            raise BadInput(f"{self._path} is a run of its own, and the batch needs its name. Move it.")
        return run

    def remaining(self, items: list[Item]) -> list[Item]:
        """Those that have no result, with the unfinished one first."""
        done = {key: record["batch"] for key, record in self._results.done.items()}
        begun = self._unfinished and self._unfinished.header.batch
        earlier = ({begun["key"]: begun} if begun else {}) | done
        known = [(item, self._origin(item)) for item in items if item.key in earlier and not item.fault]
        for item, origin in known:
            if origin["prompt"] != earlier[item.key].get("prompt"):
                raise BadInput(
                    f"The prompt of id {item.key:.80} has changed since {self._results.path} was begun. "
                    "Give it a new id, or give -o another file."
                )
        if stale := sum(item.key in done and done[item.key].get("settings") != now["settings"] for item, now in known):
            note(f"{stale} finished items were made with other settings; delete their lines to make them again")
        left = [item for item in items if item.fault or item.key not in done]
        return sorted(left, key=lambda item: not begun or item.key != begun["key"])

    def _origin(self, item: Item) -> dict[str, Any]:
        defaults, memory = self._defaults, self._loadout.flags.memory
        groups = defaults.prompt, defaults.stop, replace(defaults.sampling, seed=-1)
        flags = [{k: v for k, v in asdict(group).items() if v not in (getattr(type(group), k), [])} for group in groups]
        settings = digest([item.fields, flags, memory.key_type, memory.value_type])
        own = {"prompt": item.asked(defaults.shared), "settings": settings}
        return {"version": VERSION, "seed": self.seed, "model": self._loadout.identity} | own

    def _ask(self, item: Item) -> tuple[Request, Reading]:
        if item.line not in self._asked:
            defaults, question = self._defaults, item.question(self._defaults.shared)
            flags = item.settings(defaults.stop, replace(defaults.sampling, seed=self.seed), defaults.prompt.escape)
            self._asked[item.line] = self._asker.ask(question, *flags, item.fields.get("json_schema"))
        return self._asked[item.line]

    def do(self, item: Item, following: Item | None) -> str | None:
        """Write its record, and return its error if it has one."""
        origin = self._origin(item)
        try:
            fields = self._generate(item, origin, self._branch(item, following))
        except (BadInput, RunFailure) as error:
            fields = {"line": item.line, "error": str(error)}
        self._results.add({"id": item.id} | fields | {"batch": origin})
        self._asked.pop(item.line, None)
        if not item.fault:
            self.clear()
        return fields.get("error")

    def _branch(self, item: Item, following: Item | None) -> int:
        try:
            return shared_length(self._ask(item)[0].prompt, self._ask(following)[0].prompt) if following else 0
        except BadInput:  # it is reported in its own turn
            return 0

    def _generate(self, item: Item, origin: dict[str, Any], branch: int) -> dict[str, Any]:
        (request, reading), loadout, origin = self._ask(item), self._loadout, origin | {"key": item.key}
        if self._unfinished and self._unfinished.header.batch == origin:
            record, request = self._unfinished, self._unfinished.header.request
            request.check(loadout.context, len(record.tokens))
            record.go_on(compared(make_header(loadout, request, reading, origin), record.header))
        else:
            request.check(loadout.context)
            self.clear()
            record = self._unfinished = RunFile.create(self._path, make_header(loadout, request, reading, origin))
        job = Job(request, loadout.drafts.drafting, tuple(record.tokens), branch, self._cache, record.state_path)
        reply, self._cache = Reply(request, reading, None), None
        with closing(record), loadout.interruptible():
            finished = reply.take(record.recording(loadout.events(replace(job, resumable=("interrupt",)))))
        if finished.reason == "interrupt" or loadout.runner.was_interrupted:
            raise KeyboardInterrupt
        return reply.fields

    def clear(self) -> None:
        if self._unfinished:
            self._unfinished.close()
            self._unfinished.drop_state()
            self._path.unlink()
        self._unfinished = None

    def close(self) -> None:
        if self._unfinished:
            self._unfinished.close()

"""What `LLM` and `AsyncLLM` share: loading the model, and turning a call's arguments into jobs."""

import difflib
import json
import logging
import os
import secrets
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import Notice, Progress, listen
from longdraft.runtime import progress_bars
from longdraft.runtime.api.keywords import (
    File,
    LoadKeywords,
    absolute_path,
    checked,
    in_keywords,
    load_options,
    naming_keywords,
)
from longdraft.runtime.api.request_group import OpenSample, RequestGroup, coalescing_tokens
from longdraft.runtime.api.saved_runs import forked_sample, resumed_sample
from longdraft.runtime.chat.chat_input import ChatInput, as_tools
from longdraft.runtime.chat.messages import read_messages
from longdraft.runtime.errors import RunFailure
from longdraft.runtime.llm_engine import TURN_SNAPSHOTS, LLMEngine, Workload
from longdraft.runtime.options import SEEDS, GenerateOptions
from longdraft.runtime.planning.plan_report import plan_fields
from longdraft.runtime.request import EMPTY_PROMPT
from longdraft.runtime.requests.fields import FIELDS, names_for_errors, with_fields, without_nulls
from longdraft.runtime.requests.vote import Vote
from longdraft.runtime.runs.forking import Changes
from longdraft.runtime.runs.saving import continuing, make_header
from longdraft.runtime.runs.sharing import shared_tokens
from longdraft.runtime.storage.run_file import RunFile, refuse_existing
from longdraft.runtime.worker.engine_thread import Delivery, EngineThread
from longdraft.runtime.worker.job import Job

_CLOSED = "The LLM has been closed."
_log = logging.getLogger("longdraft")


def _report(draws_progress: bool, event: Progress | Notice) -> None:
    if isinstance(event, Notice):
        _log.log(logging.WARNING if event.is_note else logging.INFO, in_keywords(event.text))
    elif draws_progress:
        progress_bars.draw(event)


def _close(thread: EngineThread, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave its parent's worker alone
        thread.executor.may_start_a_worker = False
        thread.stop(RunFailure(_CLOSED))
        thread.join()
        thread.executor.shut_down()


def _as_json(value: Any) -> Any:
    """Tuples become lists, and keys texts. So a keyword is checked as a batch line's field is."""

    def plain(other: Any) -> Any:
        if isinstance(other, Mapping):
            return dict(other)
        return other.tolist() if hasattr(other, "tolist") else json.JSONEncoder().default(other)  # numpy's values

    try:
        return json.loads(json.dumps(value, default=plain, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise BadInput(f"A prompt and its keywords must be JSON values, with valid Unicode: {error}.") from None


def _known_fields(keywords: Mapping[str, Any]) -> dict[str, Any]:
    fields = without_nulls(_as_json(keywords))
    for name in fields.keys() - {*FIELDS, "tools"}:
        advice = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, FIELDS, 1, 0.75))
        raise BadInput(f"A request has no keyword {name}.{advice}")
    return fields


class BaseLLM:
    _cache_mebibytes: int | None = None  # RAM for cached prefixes, as --cache-ram. It selects the server's scheduling.

    def __init__(self, model: File | None = None, **keywords: Unpack[LoadKeywords]) -> None:
        """Load a GGUF file, a checkpoint's folder or a name from `longdraft models`. `hf` downloads a model instead."""
        keywords = checked(keywords)
        self._shows_progress = keywords.get("progress", False)
        listen(partial(_report, self._shows_progress))
        with naming_keywords():
            self._engine = engine = LLMEngine(load_options(model, keywords))
            try:
                slots, cache = keywords.get("slots"), self._cache_mebibytes
                workload = Workload(snapshots=TURN_SNAPSHOTS, slots=slots, cache_mebibytes=cache, on_disk="replies")
                engine.plan_memory(workload)
                self._builder = replace(engine.builder(keywords.get("chat_template")), context=engine.context)
                with ThreadPoolExecutor(1) as pool:
                    # A request that is built and never submitted warms up the tokenizer and the chat template.
                    pool.submit(self._jobs_for_prompt, "Hi", {})
                    engine.executor.keep_loaded(engine.setup)
            except BaseException:
                engine.executor.close()
                raise
        self._thread = EngineThread(engine.executor, engine.setup)
        self._thread.start()
        self._owner = os.getpid()
        self._finalizer = weakref.finalize(self, _close, self._thread, self._owner)

    def close(self) -> None:
        """Free the model. Calls that are under way raise `RunFailure`."""
        self._finalizer()

    @property
    def plan(self) -> dict[str, Any]:
        """The memory plan, with the fields that `longdraft inspect --json` has under `plan`."""
        return plan_fields(self._engine.setup.plan)

    def tokenize(self, text: str) -> list[int]:
        """The ids that the text has as a raw prompt."""
        if not isinstance(text, str):
            raise BadInput(f"tokenize takes text, not {type(text).__name__}.")
        return self._engine.tokenizer.encode(_as_json(text))

    def _open(
        self, samples: list[OpenSample], deliver: Callable[[Delivery], object], streams: bool
    ) -> "closing[RequestGroup]":
        if os.getpid() != self._owner:
            raise RunFailure("An LLM cannot be used in a forked process. Use threads, or `generate_many`.")
        if not self._finalizer.alive:
            raise RunFailure(_CLOSED)
        # More requests are submitted than there are slots, so the scheduler sees which waiting ones share a prefix.
        window = 2 * self._engine.setup.plan.target.settings.slots + 1
        if not streams and not any(sample.job.request.segments[-1].answer_stops for sample in samples):
            deliver = coalescing_tokens(deliver)
        return closing(RequestGroup(self._thread, samples, window, deliver))

    def _jobs_for_prompt(
        self, prompt: Any, keywords: Mapping[str, Any], save: File | None = None, own: Mapping[str, Any] | None = None
    ) -> list[OpenSample]:
        """Build the jobs of one prompt. Its `own` keywords are laid over the others."""
        engine, prompt = self._engine, _as_json(prompt)
        shared, own = _known_fields(keywords), _known_fields(own or {})
        fields = shared | own
        if not prompt:
            raise BadInput(EMPTY_PROMPT)
        with naming_keywords():
            is_text = isinstance(prompt, str)
            messages = [{"role": "user", "content": prompt}] if is_text else read_messages(prompt, "The prompt")
            question = ChatInput(messages, as_tools(fields.get("tools"), "tools"), is_conversation=not is_text)
            options = with_fields(with_fields(GenerateOptions(), shared), own).seeded()
            request, parsing = self._builder.build(question, options, names_for_errors(fields))
            requests = map(request.sample, range(options.samples))
            samples = [
                OpenSample(Job(each, engine.drafts.drafting), engine.collector(each, parsing)) for each in requests
            ]
            for sample in samples if options.vote else ():
                sample.vote, sample.voters = Vote.of(options), samples
            if save is not None:
                if len(samples) > 1:
                    raise BadInput("A run file holds one reply, so save cannot be used with n.")
                refuse_existing(path := absolute_path(save, "save"))
                samples[0].open_run_file = partial(
                    RunFile.create, path, make_header(engine, request, parsing), engine.tokenizer.piece
                )
        return samples

    def _job_for_stream(self, prompt: Any, keywords: Mapping[str, Any], save: File | None) -> list[OpenSample]:
        if len(samples := self._jobs_for_prompt(prompt, keywords, save)) > 1:
            raise BadInput("A stream has one reply, so it cannot be used with n.")
        return samples

    def _jobs_for_prompts(self, prompts: Any, keywords: Mapping[str, Any]) -> list[list[OpenSample]]:
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise BadInput("generate_many takes a list of prompts. For one prompt, use generate.")
        found = []
        for index, prompt in enumerate(prompts):
            own = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
            try:
                given = [each for each in (own.pop("prompt", None), own.pop("messages", None)) if each is not None]
                if len(given) != 1:
                    raise BadInput('A dictionary needs either "prompt" or "messages".')
                found.append(self._jobs_for_prompt(given[0], keywords, own=own))
            except BadInput as error:
                error.args = (f"Prompt {index}: {error}",)
                raise
        return found

    def _jobs_for_sweep(
        self, prompt: Any, keyword: str, values: Any, keywords: Mapping[str, Any]
    ) -> Iterator[list[OpenSample]]:
        """Each value's samples must have ended before the next are taken, since those start from their tokens."""
        if not isinstance(keyword, str) or isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise BadInput('sweep takes a keyword and a list of its values, as in "reasoning_budget", [0, 256].')
        if keywords.get("seed") in (None, -1, SEEDS):
            keywords = {**keywords, "seed": secrets.randbelow(SEEDS)}
        groups = [self._jobs_for_prompt(prompt, keywords, own={keyword: value}) for value in values]

        def in_turn() -> Iterator[list[OpenSample]]:
            for index, samples in enumerate(groups):
                earlier = [sample.collector for group in groups[:index] for sample in group]
                for sample in samples:
                    request = sample.job.request
                    shared = shared_tokens(request, earlier, self._engine.tokenizer.piece)
                    sample.job = continuing(self._engine, request, sample.collector.parsing, shared)
                yield samples

        return in_turn()

    def _job_for_resume(self, path: File, max_tokens: int | None, answer_now: bool) -> list[OpenSample]:
        return [resumed_sample(self._engine, path, max_tokens, answer_now)]

    def _job_for_fork(
        self, path: File, at: int, save: File | None, insert: str, answer_now: bool, keywords: Mapping[str, Any]
    ) -> list[OpenSample]:
        if not isinstance(insert, str):
            raise BadInput(f"insert must be text, not {type(insert).__name__}.")
        changes = Changes(_known_fields(keywords), _as_json(insert), answer_now)
        return [forked_sample(self._engine, path, _as_json(at), save, changes)]

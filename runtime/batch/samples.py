"""Turns an item of a batch into the jobs of its samples."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from longdraft.cli.flags.groups import PromptFlags, SamplingFlags, StopFlags
from longdraft.cli.flags.request import FlagRequests, PromptFiles
from longdraft.cli.terminal.printer import Reply
from longdraft.runtime.batch.items import Item, digest
from longdraft.runtime.chat.chat_input import ChatInput
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.llm_engine import Prepared
from longdraft.runtime.options import SEEDS
from longdraft.runtime.request import Request
from longdraft.runtime.requests.fields import sample_count, spelling_on
from longdraft.runtime.storage.run_file import RunFile
from longdraft.runtime.worker.job import Job


@dataclass(frozen=True)
class Defaults:
    """What the flags give each item."""

    shared: ChatInput
    prompt: PromptFlags
    files: PromptFiles
    stop: StopFlags
    sampling: SamplingFlags
    logprobs: int | None


class Sample(NamedTuple):
    """One reply that is ready to be submitted."""

    job: Job
    reply: Reply
    parsing: ParseSettings
    run_file: RunFile | None = None


class Samples:
    def __init__(self, prepared: Prepared, defaults: Defaults) -> None:
        """`defaults` has the batch's seed and date."""
        self._prepared = prepared
        self._shared = defaults.shared
        self._requests = FlagRequests(prepared, defaults.prompt, defaults.logprobs, defaults.shared, defaults.files)
        self._requests.sampling(defaults.sampling, defaults.stop)  # this refuses bad flags before any item does
        self._options = self._requests.options(defaults.stop, defaults.sampling)

    def of(self, item: Item) -> Iterator[Sample]:
        """Every sample after the first finds the prompt in the caches."""
        question, options = item.question(self._shared), item.options(self._options)
        first, parsing = self._requests.builder.build(question, options, spelling_on(item.fields))
        first.check(self._prepared.context)
        for index in range(sample_count(item.fields)):
            seed = (first.sampling.seed + index) % SEEDS
            yield self.for_request(replace(first, sampling=replace(first.sampling, seed=seed)), parsing)

    def for_request(self, request: Request, parsing: ParseSettings) -> Sample:
        job = Job(request, self._prepared.drafts.drafting, resumable=("interrupt",))
        return Sample(job, Reply(request, parsing, self._prepared, None), parsing)

    def template_hash(self, item: Item) -> str:
        """Of what the chat template is, and what it is given besides the messages."""
        options = item.options(self._options)
        return digest(
            [self._requests.template, options.template_variables, options.enable_thinking, options.reasoning_effort]
        )

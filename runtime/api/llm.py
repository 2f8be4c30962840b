"""`LLM`, for scripts and notebooks."""

from collections.abc import Callable, Generator, Iterable, Mapping
from itertools import chain
from queue import SimpleQueue
from typing import Any, Self, Unpack

from tqdm.auto import tqdm

from longdraft.runtime.api.base import BaseLLM
from longdraft.runtime.api.keywords import File, Prompt, RequestKeywords, absolute_path, naming_keywords
from longdraft.runtime.api.replies import Chunk, Reply
from longdraft.runtime.api.request_group import OpenSample, raise_failure, reply_of
from longdraft.runtime.api.saved_runs import verifying
from longdraft.runtime.runs.verifying import Verification
from longdraft.runtime.worker.engine_thread import Delivery


class LLM(BaseLLM):
    """A loaded model. Any thread may call its methods, and their requests then share the model's steps."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def generate(self, prompt: Prompt, *, save: File | None = None, **keywords: Unpack[RequestKeywords]) -> Reply:
        """Answer text or messages. `save` names a new run file, which `resume` can go on with."""
        return self._reply(self._jobs_for_prompt(prompt, keywords, save))

    def stream(
        self, prompt: Prompt, *, save: File | None = None, **keywords: Unpack[RequestKeywords]
    ) -> Generator[Chunk, None, None]:
        """As `generate`, but in chunks. Dropping or closing the stream cancels the request."""
        samples = self._job_for_stream(prompt, keywords, save)

        def chunks() -> Generator[Chunk, None, None]:
            yield from self._run(samples, streams=True)
            raise_failure(samples)
            yield Chunk(reply=reply_of(samples))

        return chunks()

    def generate_many(
        self, prompts: Iterable[Prompt | Mapping[str, Any]], **keywords: Unpack[RequestKeywords]
    ) -> list[Reply]:
        """Answer the prompts at once. A reply that fails has an `error`, so that the others are not lost."""
        groups = self._jobs_for_prompts(prompts, keywords)
        samples = list(chain.from_iterable(groups))
        with tqdm(total=len(samples), unit="reply", leave=False, disable=not self._shows_progress) as bar:
            for _ in self._run(samples, lambda ended: bar.update(ended - bar.n)):
                pass
        return list(map(reply_of, groups))

    def sweep(
        self, prompt: Prompt, keyword: str, values: Iterable[Any], **keywords: Unpack[RequestKeywords]
    ) -> list[Reply]:
        """Answer once for each value of one keyword, with one seed. A sweep of budgets generates its thought once."""
        groups = self._jobs_for_sweep(prompt, keyword, values, keywords)
        return [self._reply(samples) for samples in groups]

    def resume(self, path: File, *, max_tokens: int | None = None, answer_now: bool = False) -> Reply:
        """Go on with a saved run, and return its whole reply. `max_tokens` counts all of it, and -1 has no limit."""
        return self._reply(self._job_for_resume(path, max_tokens, answer_now))

    def fork(
        self,
        path: File,
        at: int,
        *,
        save: File | None = None,
        insert: str = "",
        answer_now: bool = False,
        **keywords: Unpack[RequestKeywords],
    ) -> Reply:
        """Keep the first `at` tokens of a saved run, and go on. The keywords change its sampling and stop rules."""
        return self._reply(self._job_for_fork(path, at, save, insert, answer_now, keywords))

    def verify(self, path: File, *, logprobs: int | None = None) -> Verification:
        """Check every token of a saved run against the model. With `logprobs`, a sound run's file gets them."""
        with verifying(self._engine, absolute_path(path, "path"), logprobs) as (verifier, sample):
            for _ in self._run([sample]):
                pass
            raise_failure([sample])
        return verifier.result()

    def _reply(self, samples: list[OpenSample]) -> Reply:
        with tqdm(unit="token", leave=False, disable=not self._shows_progress) as bar:
            for _ in self._run(samples, lambda _: bar.update(sum(len(x.collector.tokens) for x in samples) - bar.n)):
                pass
        raise_failure(samples)
        return reply_of(samples)

    def _run(
        self, samples: list[OpenSample], after_step: Callable[[int], object] = lambda _: None, streams: bool = False
    ) -> Generator[Chunk, None, None]:
        """`after_step` is told how many samples have ended."""
        inbox = SimpleQueue[Delivery]()
        with naming_keywords(), self._open(samples, inbox.put, streams) as group:
            while group.fill_window():
                yield from group.take(inbox.get())
                after_step(group.ended)

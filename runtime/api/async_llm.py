"""`AsyncLLM`, for servers and other asyncio programs."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import ExitStack, aclosing
from itertools import chain
from typing import Any, Self, Unpack

from longdraft.runtime.api.base import BaseLLM
from longdraft.runtime.api.keywords import File, Prompt, RequestKeywords, absolute_path, naming_keywords
from longdraft.runtime.api.replies import Chunk, Reply
from longdraft.runtime.api.request_group import OpenSample, raise_failure, reply_of
from longdraft.runtime.api.saved_runs import verifying
from longdraft.runtime.runs.verifying import Verification
from longdraft.runtime.worker.engine_thread import Delivery


class AsyncLLM(BaseLLM):
    """The twin of `LLM`. Its constructor blocks until the model has loaded. Cancelling a task cancels its request."""

    _cache_mebibytes = 8192  # as `longdraft serve` has by default

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    async def generate(self, prompt: Prompt, *, save: File | None = None, **keywords: Unpack[RequestKeywords]) -> Reply:
        """Answer text or messages. `save` names a new run file, which `resume` can go on with."""
        return await self._reply(await asyncio.to_thread(self._jobs_for_prompt, prompt, keywords, save))

    async def stream(
        self, prompt: Prompt, *, save: File | None = None, **keywords: Unpack[RequestKeywords]
    ) -> AsyncGenerator[Chunk, None]:
        """As `generate`, but in chunks. Dropping or closing the stream cancels the request."""
        samples = await asyncio.to_thread(self._job_for_stream, prompt, keywords, save)
        async with aclosing(self._run(samples, streams=True)) as chunks:
            async for chunk in chunks:
                yield chunk
        raise_failure(samples)
        yield Chunk(reply=await asyncio.to_thread(reply_of, samples))

    async def generate_many(
        self, prompts: Iterable[Prompt | Mapping[str, Any]], **keywords: Unpack[RequestKeywords]
    ) -> list[Reply]:
        """Answer the prompts at once. A reply that fails has an `error`, so that the others are not lost."""
        groups = await asyncio.to_thread(self._jobs_for_prompts, prompts, keywords)
        async for _ in self._run(list(chain.from_iterable(groups))):
            pass
        return await asyncio.to_thread(list, map(reply_of, groups))

    async def sweep(
        self, prompt: Prompt, keyword: str, values: Iterable[Any], **keywords: Unpack[RequestKeywords]
    ) -> list[Reply]:
        """Answer once for each value of one keyword, with one seed. A sweep of budgets generates its thought once."""
        groups = await asyncio.to_thread(self._jobs_for_sweep, prompt, keyword, values, keywords)
        return [await self._reply(samples) for samples in groups]

    async def resume(self, path: File, *, max_tokens: int | None = None, answer_now: bool = False) -> Reply:
        """Go on with a saved run, and return its whole reply. `max_tokens` counts all of it, and -1 has no limit."""
        return await self._reply(await asyncio.to_thread(self._job_for_resume, path, max_tokens, answer_now))

    async def fork(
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
        return await self._reply(
            await asyncio.to_thread(self._job_for_fork, path, at, save, insert, answer_now, keywords)
        )

    async def verify(self, path: File, *, logprobs: int | None = None) -> Verification:
        """Check every token of a saved run against the model. With `logprobs`, a sound run's file gets them."""
        with ExitStack() as held:
            opening = verifying(self._engine, absolute_path(path, "path"), logprobs)
            verifier, sample = await asyncio.to_thread(held.enter_context, opening)
            async for _ in self._run([sample]):
                pass
            raise_failure([sample])
            await asyncio.to_thread(held.close)
        return verifier.result()

    async def _reply(self, samples: list[OpenSample]) -> Reply:
        async for _ in self._run(samples):
            pass
        raise_failure(samples)
        return await asyncio.to_thread(reply_of, samples)

    async def _run(self, samples: list[OpenSample], streams: bool = False) -> AsyncGenerator[Chunk, None]:
        inbox = asyncio.Queue[Delivery]()
        in_loop = asyncio.get_running_loop().call_soon_threadsafe
        with naming_keywords(), self._open(samples, lambda events: in_loop(inbox.put_nowait, events), streams) as group:
            while group.fill_window():
                events = await inbox.get()
                for chunk in await asyncio.to_thread(group.take, events) if group.may_wait else group.take(events):
                    yield chunk

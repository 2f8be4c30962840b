"""One model in the server: its engine, which can be loaded and unloaded, and the requests that hold it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from longdraft.runtime.generation.events import Token
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.options import GenerateOptions
from longdraft.runtime.requests.builder import RequestBuilder
from longdraft.runtime.runs.autosave import rescue
from longdraft.server.choice import Choice
from longdraft.server.control import OpenCompletions
from longdraft.server.errors import SHUTTING_DOWN, ApiError
from longdraft.server.metrics import Metrics
from longdraft.server.replying import Shared
from longdraft.server.request_queue import RequestQueue
from longdraft.server.served import ServedModel


@dataclass(frozen=True)
class PlannedModel:
    """Its engine has a memory plan, and has loaded nothing."""

    engine: LLMEngine
    names: list[str]
    builder: RequestBuilder
    defaults: GenerateOptions


@dataclass(frozen=True)
class InstanceSettings:
    """They are the same for all models."""

    max_queue: int
    ping_seconds: float | None
    save_folder: Path | None  # for requests that fail, or are open when the server stops
    metrics: Metrics


class ModelInstance:
    """Its methods belong to the event loop."""

    shared: Shared  # while it is loaded

    def __init__(self, planned: PlannedModel, settings: InstanceSettings) -> None:
        self.engine = engine = planned.engine
        self.name = planned.names[0]
        builder, scales = replace(planned.builder, context=engine.context), engine.options.source.adapters
        self.served = ServedModel(planned.names, builder, planned.defaults, [adapter.scale for adapter in scales])
        self.slots = engine.setup.plan.target.settings.slots
        self.queue: RequestQueue | None = None  # from the start of a load to the start of an unload
        self.users = 0  # HTTP requests
        self.last_used = time.monotonic()
        self.is_draining = False  # whether it takes no more requests, because another model needs its memory
        self._settings = settings
        self._loaded: asyncio.Future[None] | None = None

    @property
    def is_idle(self) -> bool:
        return not (self.users or (self.queue and self.queue.open))

    async def load(self, on_failure: Callable[[Exception], None], retries: bool) -> None:
        """A failed load is raised. `on_failure` gets a fatal error after that."""
        engine, settings = self.engine, self._settings
        self.queue = queue = RequestQueue(engine.executor, engine.setup, settings.max_queue, retries)
        completions = OpenCompletions(queue.thread, engine.tokenizer)
        drafting = engine.drafts.drafting
        self.shared = Shared(queue, drafting, settings.metrics, settings.ping_seconds, self._save, completions)
        self._loaded = loaded = asyncio.get_running_loop().create_future()

        def fail(error: Exception) -> None:
            if loaded.done():
                on_failure(error)
            else:
                loaded.set_exception(error)

        settings.metrics.queues.append(queue)
        queue.start(lambda: None if loaded.done() else loaded.set_result(None), fail)
        try:
            await loaded
        except Exception:
            await self.unload()
            raise
        self.last_used = time.monotonic()

    def stop(self) -> None:
        """Fail its requests and its load."""
        if self.queue:
            self.queue.stop()
        if self._loaded and not self._loaded.done():
            self._loaded.set_exception(ApiError(503, SHUTTING_DOWN))

    async def unload(self) -> None:
        """It can be loaded again, with the same plan."""
        queue, executor, self.queue = self.queue, self.engine.executor, None
        executor.may_start_a_worker = False
        if queue:
            queue.stop()
            self._settings.metrics.queues.remove(queue)
            await asyncio.to_thread(queue.thread.join)
        await asyncio.to_thread(executor.shut_down)
        self.engine.replace_executor()

    def _save(self, choice: Choice, tokens: list[Token]) -> None:
        if self._settings.save_folder:
            rescue(self.engine, choice.request, choice.parsing, tokens, self._settings.save_folder)

"""Decides which models are loaded: a server has one model, or loads those of the library as requests name them."""

import asyncio
import ctypes
import gc
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Protocol

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.errors import RunFailure
from longdraft.server.errors import CANNOT_LOAD, SHUTTING_DOWN, ApiError
from longdraft.server.log import log
from longdraft.server.model_instance import InstanceSettings, ModelInstance, PlannedModel

_POLL_SECONDS = 0.05  # between two looks at whether a model has become idle
_MOST_NAMES_IN_AN_ERROR = 100

HasLeft = Callable[[], Awaitable[bool]]  # whether the client that waits for a model has disconnected


class Library(Protocol):
    """The models that a server may load. Its methods read files, so they run in threads."""

    default: str | None  # for a request that names none

    def names(self) -> list[str]: ...

    def find(self, name: str) -> str | None:
        """The listed name that a client means."""

    def plan(self, name: str, free_memory: Mapping[str, int]) -> PlannedModel:
        """`free_memory` is as in `Workload`."""


class ModelPool(ABC):
    """Its methods belong to the event loop."""

    def __init__(self, settings: InstanceSettings, idle_seconds: float | None) -> None:
        self.instances: dict[str, ModelInstance] = {}
        self.is_stopping = False
        self.settings = settings
        self._idle_seconds = idle_seconds
        self._changing = asyncio.Lock()  # Models are loaded and unloaded one at a time, in the order of the requests.
        self._waiting = 0

    async def run(self, on_failure: Callable[[Exception], None]) -> None:
        """Unload models after --sleep-idle-seconds, until the server stops."""
        while self._idle_seconds and not self.is_stopping:
            await asyncio.sleep(min(self._idle_seconds / 4, 0.5))
            await self._unload_idle()

    @asynccontextmanager
    async def holding(self, name: str | None, has_left: HasLeft) -> AsyncIterator[ModelInstance]:
        """The model is loaded, and stays so within this block."""
        instance = await self._loaded(name, has_left)
        instance.users += 1
        try:
            yield instance
        finally:
            instance.users -= 1
            instance.last_used = time.monotonic()

    @asynccontextmanager
    async def describing(self, name: str | None, has_left: HasLeft) -> AsyncIterator[ModelInstance]:
        """For a route that needs no weights."""
        async with self.holding(name, has_left) as instance:
            yield instance

    def check_running(self) -> None:
        if self.is_stopping:
            raise ApiError(503, SHUTTING_DOWN)

    def check_health(self) -> None:
        self.check_running()

    def check_room(self) -> None:
        """Refuse early, before the body is read."""
        self.check_health()

    @abstractmethod
    async def names(self) -> list[str]: ...

    @abstractmethod
    async def listed_name(self, name: str | None) -> str: ...

    def stop(self) -> None:
        self.is_stopping = True
        for instance in self.instances.values():
            instance.stop()

    async def close(self) -> None:
        async with self._changing:
            for instance in self.instances.values():
                await instance.unload()

    @abstractmethod
    async def _loaded(self, name: str | None, has_left: HasLeft) -> ModelInstance: ...

    @asynccontextmanager
    async def _turn_to_load(self, has_left: HasLeft) -> AsyncIterator[None]:
        if self._waiting > self.settings.max_queue:
            raise ApiError(429, f"The queue is full: {self._waiting} requests wait for a model. Try again later.")
        self._waiting += 1
        try:
            async with self._changing:
                await self._check_still_wanted(has_left)
                yield
        finally:
            self._waiting -= 1

    async def _check_still_wanted(self, has_left: HasLeft) -> None:
        """A load that has begun goes on, so that a client with a short timeout gets the model on a later try."""
        self.check_running()
        if await has_left():
            raise ApiError(499, "The client has disconnected.")

    async def _unload(self, instance: ModelInstance, reason: str) -> None:
        await instance.unload()
        log(instance.name, f"unloaded, since {reason}")
        asyncio.get_running_loop().call_later(_POLL_SECONDS, _release_memory)  # By then no caller holds the instance.

    async def _unload_idle(self) -> None:
        for instance in list(self.instances.values()):
            if self._has_been_idle_too_long(instance) and not self._changing.locked():
                async with self._changing:
                    await self._unload(instance, "it was idle")

    def _has_been_idle_too_long(self, instance: ModelInstance) -> bool:
        is_due = time.monotonic() - instance.last_used > (self._idle_seconds or 0)
        return is_due and instance.queue is not None and instance.is_idle


class OneModel(ModelPool):
    """A server with one model, which answers to any name. The model keeps its memory plan while it is unloaded."""

    def __init__(self, planned: PlannedModel, settings: InstanceSettings, idle_seconds: float | None) -> None:
        super().__init__(settings, idle_seconds)
        self.instance = ModelInstance(planned, settings)
        self.instances[self.instance.name] = self.instance
        self._has_loaded = self._cannot_wake = False

    async def run(self, on_failure: Callable[[Exception], None]) -> None:
        self._on_failure = on_failure
        try:
            async with self._changing:
                await self.instance.load(on_failure, retries=False)
        except Exception as error:
            if not self.is_stopping:
                on_failure(error)
            return
        self._has_loaded = True
        log("the model is ready")
        await super().run(on_failure)

    @asynccontextmanager
    async def describing(self, name: str | None, has_left: HasLeft) -> AsyncIterator[ModelInstance]:
        yield self.instance

    def check_health(self) -> None:
        """The health routes need no key, so no message names a file."""
        super().check_health()
        if not self._has_loaded:
            raise ApiError(503, "The model is loading.")
        if self._cannot_wake:
            raise ApiError(503, CANNOT_LOAD)
        if self.instance.queue and self.instance.queue.thread.is_ready:
            self.instance.queue.check_ready()

    def check_room(self) -> None:
        if self._cannot_wake:  # The server is not healthy, but this request tries the load again.
            self.check_running()
        else:
            self.check_health()
        if self.instance.queue:
            self.instance.queue.check_room(1)

    async def names(self) -> list[str]:
        return [self.instance.name]

    async def listed_name(self, name: str | None) -> str:
        return self.instance.name

    async def _loaded(self, name: str | None, has_left: HasLeft) -> ModelInstance:
        if not (self.instance.queue and self.instance.queue.thread.is_ready):
            async with self._turn_to_load(has_left):
                if not self.instance.queue:
                    await self._wake()
        return self.instance

    async def _wake(self) -> None:
        try:
            await _load_for_a_request(self.instance, self._on_failure)
        finally:
            self._cannot_wake = self.instance.queue is None


class ManyModels(ModelPool):
    """llama-server's router mode. Each model is planned as if it were alone, so the others never decide its text."""

    def __init__(
        self, library: Library, models_max: int, settings: InstanceSettings, idle_seconds: float | None
    ) -> None:
        """With a `models_max` of 0, only memory limits the number of loaded models."""
        super().__init__(settings, idle_seconds)
        self._library, self._models_max = library, models_max

    async def names(self) -> list[str]:
        return await asyncio.to_thread(self._library.names)

    async def listed_name(self, name: str | None) -> str:
        name = name or self._library.default
        if name in self.instances:
            return str(name)
        if name and (found := await asyncio.to_thread(self._library.find, name)):
            return found
        names = await self.names()
        if not name and len(names) == 1:
            return names[0]
        problem = f"No model is named {name!r:.100}" if name else 'The request needs a "model"'
        choices = ", ".join(names[:_MOST_NAMES_IN_AN_ERROR])
        if len(names) > _MOST_NAMES_IN_AN_ERROR:
            choices += ", ..."
        advice = f"Choose from: {choices}." if names else "The server has none; `longdraft models pull` downloads one."
        raise ApiError(404 if name else 400, f"{problem}. {advice}")

    async def _loaded(self, name: str | None, has_left: HasLeft) -> ModelInstance:
        name = await self.listed_name(name)
        if instance := self._ready(name):
            return instance
        async with self._turn_to_load(has_left):
            if instance := self._ready(name):
                return instance
            if broken := self.instances.get(name):
                await self._unload(broken, "it has failed")
            instance = ModelInstance(await self._planned(name), self.settings)
            try:
                await self._make_room(instance, has_left)
                self.instances[name] = instance
                await _load_for_a_request(instance, lambda error: log(name, f"error: {error}"))
            except BaseException:
                self.instances.pop(name, None)
                await instance.unload()
                raise
            return instance

    def _ready(self, name: str) -> ModelInstance | None:
        instance = self.instances.get(name)
        is_ready = instance and instance.queue and instance.queue.is_working and not instance.is_draining
        return instance if is_ready else None

    async def _planned(self, name: str) -> PlannedModel:
        plans = (instance.engine.setup.plan for instance in self.instances.values())
        free_memory = {use.device.name: use.device.free for plan in plans for use in plan.uses}
        try:
            return await asyncio.to_thread(self._library.plan, name, free_memory)
        except BadInput as error:
            log(name, f"error: {error}")
            raise ApiError(400, f"The model {name} cannot be used: {error}") from error

    async def _make_room(self, new: ModelInstance, has_left: HasLeft) -> None:
        """If all models are busy, the least recently used one is drained: it gets no new requests until it is idle."""
        try:
            while not self._has_room(new):
                await self._check_still_wanted(has_left)
                by_use = sorted(self.instances.values(), key=lambda each: each.last_used)
                if idle := next((each for each in by_use if each.is_idle), None):
                    await self._unload(idle, f"{new.name} needs its place")
                    continue
                if not any(each.is_draining for each in by_use):
                    by_use[0].is_draining = True
                await asyncio.sleep(_POLL_SECONDS)
            self.check_health()
        finally:
            for instance in self.instances.values():
                instance.is_draining = False

    def _has_room(self, new: ModelInstance) -> bool:
        if self._models_max and len(self.instances) >= self._models_max:
            return False
        taken = Counter[str]()
        for instance in self.instances.values():
            taken.update({use.device.name: use.total for use in instance.engine.setup.plan.uses})
        shared = (use for use in new.engine.setup.plan.uses if use.device.name in taken)
        return all(taken[use.device.name] + use.total + new.engine.options.margin <= use.device.free for use in shared)

    async def _unload(self, instance: ModelInstance, reason: str) -> None:
        del self.instances[instance.name]
        await super()._unload(instance, reason)


async def _load_for_a_request(instance: ModelInstance, on_failure: Callable[[Exception], None]) -> None:
    started = time.monotonic()
    try:
        await instance.load(on_failure, retries=True)
    except (BadInput, RunFailure) as error:
        log(instance.name, f"error: {error}")
        raise ApiError(503, f"The model {instance.name} cannot be loaded. The server's log has the cause.") from error
    log(instance.name, f"loaded in {time.monotonic() - started:.1f} s")


def _release_memory() -> None:
    """A model's tokenizer and headers lie in reference cycles. And glibc keeps freed memory unless it is asked."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)

"""Loads a target and its draft model into this process, for benchmarks that choose each request's draft settings."""

from pathlib import Path

from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    MemoryFlags,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
    StopFlags,
)
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.request import FlagRequests
from longdraft.runtime.chat.chat_input import ChatInput
from longdraft.runtime.llm_engine import LLMEngine, Workload
from longdraft.runtime.request import Request
from longdraft.runtime.worker.loaded_models import LoadedModels

_CONTEXT = 1024


def load_with_drafter(model: Path, drafter: Path) -> tuple[LLMEngine, LoadedModels]:
    flags = EngineFlags(ModelFlags(model), DraftFlags(draft_model=drafter), MemoryFlags(_CONTEXT), DeviceFlags())
    engine, loaded = engine_for(flags, recovers=False), LoadedModels()
    engine.plan_memory(Workload(), 1)
    list(loaded.load(engine.setup))
    return engine, loaded


def seeded_request(engine: LLMEngine, question: ChatInput, max_tokens: int) -> Request:
    request, _ = FlagRequests(engine, PromptFlags()).build(question, StopFlags(max_tokens), SamplingFlags(seed=1))
    return request

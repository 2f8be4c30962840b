"""Goes on with a chat on another model."""

from dataclasses import replace
from pathlib import Path

from longdraft.cli.commands.chat.session import ChatSession
from longdraft.cli.flags.groups import DraftFlags
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.config.options import DraftOptions, ModelSource
from longdraft.runtime.llm_engine import TURN_SNAPSHOTS, LLMEngine, Workload

NO_TEMPLATE = "A chat needs a chat template. Give one with --chat-template-file, or use `longdraft run`."


def switch_model(session: ChatSession, path: Path) -> None:
    """The old model's drafter, adapters and RoPE flags stay behind. After a failure, the next reply loads it again."""
    old, settings = session.engine, session.settings
    source = ModelSource(path, offline=old.options.source.offline, models_dirs=old.options.source.models_dirs)
    engine = LLMEngine(replace(old.options, source=source, draft=DraftOptions()), old.executor.recovers)
    try:
        requests = session.requests.for_engine(engine)
        if not requests.builder.prompter:
            raise BadInput(NO_TEMPLATE)
        requests.sampling(settings.sampling, settings.stop)
        old.executor.shut_down()  # The plan goes by the free memory.
        old.replace_executor()
        workload = Workload(snapshots=TURN_SNAPSHOTS, on_disk="replies" if old.setup.disk_cache else None)
        engine.plan_memory(workload, settings.sampling.seed)
        engine.load()
    except BaseException:
        engine.executor.close()
        raise
    session.engine, session.requests, session.prompt_cache = engine, requests, None
    settings.draft, settings.drafts = DraftFlags(), engine.drafts
    session.conversation = replace(session.conversation, dropped=0, trims=0)

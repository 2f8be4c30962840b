"""Reads the server's flags, plans its slots, and puts its parts together."""

from contextlib import ExitStack, closing
from pathlib import Path

from longdraft.cli.commands.serve.flags import ServerFlags, VllmFlags, comma_list
from longdraft.cli.commands.serve.other_flags import SERVER_FLAGS
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.departures import departures
from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    MemoryFlags,
    ModelFlags,
    PromptFlags,
    SamplingFlags,
    SlotFlags,
    StopFlags,
)
from longdraft.cli.flags.load import EngineFlags, engine_for
from longdraft.cli.flags.parsing import StrictCommand, Typed, with_flag_groups
from longdraft.cli.flags.ranks import RankFlags, joined
from longdraft.cli.flags.request import FlagRequests
from longdraft.cli.terminal.messages import note, say
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.llm_engine import TURN_SNAPSHOTS, Workload
from longdraft.runtime.requests.fields import names_for_errors


class ServeCommand(StrictCommand):
    others = StrictCommand.others | {spelling: other for other in SERVER_FLAGS for spelling in other.spellings}
    operand_settings = ("model",)


PARSER = ServeCommand  # `longdraft.cli.app` looks for this name


@with_flag_groups
def serve(
    source: ModelFlags,
    own: ServerFlags,
    slots: SlotFlags,
    vllm: VllmFlags,
    prompt: PromptFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
    draft: DraftFlags,
    memory: MemoryFlags,
    devices: DeviceFlags,
    rank_flags: RankFlags,
    config: ConfigFlags,
    typed: Typed,
) -> None:
    """Serve the OpenAI, Anthropic and llama-server APIs over HTTP. The flags are each request's defaults."""
    # These import the HTTP libraries, which no other command should wait for.
    from longdraft.server.app import ServerSettings, run_server
    from longdraft.server.listening import bound_socket, is_local

    if prompt.prompt is not None or prompt.file or prompt.messages or prompt.tools:
        raise BadInput("A server takes prompts and tools from its requests. Drop -p, -f, --messages and --tools.")
    if prompt.system or prompt.system_file:
        note("-sys has no effect: each request has its own system message")
    flags, slots = vllm.applied(EngineFlags(source, draft, memory, devices), slots)
    with ExitStack() as held:
        ranks = held.enter_context(joined(rank_flags, flags))
        keys = own.keys()
        _make_folder(own.save_failed)
        listener = held.enter_context(closing(bound_socket(own.host, own.port)))
        if not keys and not is_local(listener):
            _allow_open_server(own.host, typed)
        engine = held.enter_context(engine_for(flags, recovers=True, ranks=ranks))
        requests = FlagRequests(engine, prompt)
        defaults = requests.options(stop, sampling)
        requests.builder.build_raw([0], defaults, names_for_errors())  # this refuses bad flags before any request does
        engine.departures = departures(engine, requests.sampling(sampling, stop), prompt, typed)
        engine.plan_memory(
            Workload(snapshots=TURN_SNAPSHOTS, slots=slots.wanted, cache_mebibytes=own.cache_ram), defaults.seed
        )
        settings = ServerSettings(
            names=comma_list(own.alias) or [flags.source.hf_repo or engine.target.file.path.name],
            builder=requests.builder,
            defaults=defaults,
            host=own.host,
            keys=keys,
            origins=comma_list(own.cors_origins),
            allowed_hosts=comma_list(own.allowed_hosts.lower()),
            max_queue=own.max_queue,
            ping_seconds=own.ping_seconds if own.ping_seconds > 0 else None,
            lists_slots=own.lists_slots,
            save_folder=own.save_failed,
        )
        run_server(engine, settings, listener)


def _allow_open_server(host: str, typed: Typed) -> None:
    """A variable may have been set for llama.cpp, so it is no sign that the user wants this server to be open."""
    origin = typed.settings.origins().get("--host", {})
    if origin.get("source") == "environment":
        raise BadInput(
            f"{origin['from']} would let anyone who can reach {host} use the model. "
            f"Set a key with --api-key, or give --host {host} to serve without one."
        )
    say(f"warning: anyone who can reach {host} can use the model; set a key with --api-key")


def _make_folder(folder: Path | None) -> None:
    try:
        if folder:
            folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"Cannot make the folder {folder}: {error.strerror}. Check --save-failed.") from error

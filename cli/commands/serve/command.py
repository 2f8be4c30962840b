"""Reads the server's flags, plans its slots, and puts its parts together."""

from contextlib import ExitStack, closing
from pathlib import Path

from longdraft.cli.commands.serve.flags import ServerFlags, VllmFlags, comma_list
from longdraft.cli.commands.serve.other_flags import SERVER_FLAGS
from longdraft.cli.flags.config import ConfigFlags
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
from longdraft.cli.flags.load import load_options, obey_list_devices
from longdraft.cli.flags.parsing import StrictCommand, Typed, with_flag_groups
from longdraft.cli.flags.ranks import RankFlags, joined
from longdraft.cli.terminal.messages import note, say
from longdraft.gguf_loader.errors import BadInput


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
    """Serve the OpenAI, Anthropic and llama-server APIs over HTTP, for one model or for all that requests name."""
    # These import the HTTP libraries, which no other command should wait for.
    from longdraft.cli.commands.serve.models import FlagLibrary, ModelSettings
    from longdraft.server.app import ServerSettings, run_server
    from longdraft.server.listening import bound_socket, is_local

    if prompt.prompt is not None or prompt.file or prompt.messages or prompt.tools:
        raise BadInput("A server takes prompts and tools from its requests. Drop -p, -f, --messages and --tools.")
    if prompt.system or prompt.system_file:
        note("-sys has no effect: each request has its own system message")
    given = ModelSettings.of(typed)
    has_one_model = bool(given.names) and "models_dirs" not in typed
    if rank_flags.distributed and (own.idle_seconds > 0 or not has_one_model):
        raise BadInput(
            "--distributed keeps one model loaded. Name it with -m, and drop --sleep-idle-seconds and --models-dir."
        )
    if not has_one_model:
        obey_list_devices(devices)
        load_options(given.engine)  # this refuses bad flags before any request does
    with ExitStack() as held:
        ranks = held.enter_context(joined(rank_flags, given.engine))
        keys = own.keys()
        _make_folder(own.save_failed)
        listener = held.enter_context(closing(bound_socket(own.host, own.port)))
        if not keys and not is_local(listener):
            _allow_open_server(own.host, typed)
        settings = ServerSettings(
            host=own.host,
            keys=keys,
            origins=comma_list(own.cors_origins),
            allowed_hosts=comma_list(own.allowed_hosts.lower()),
            max_queue=own.max_queue,
            ping_seconds=own.ping_seconds if own.ping_seconds > 0 else None,
            lists_slots=own.lists_slots,
            save_folder=own.save_failed,
            models_max=own.models_max,
            idle_seconds=own.idle_seconds if own.idle_seconds > 0 else None,
        )
        if has_one_model:
            planned = given.planned(ranks)
            held.enter_context(planned.engine)
            run_server(planned, settings, listener)
        else:
            run_server(FlagLibrary(given), settings, listener)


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

"""`longdraft run`: one reply to one prompt."""

from contextlib import ExitStack, closing

from longdraft.cli.commands.one_reply import print_reply
from longdraft.cli.commands.samples import print_samples, sampled_replies
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.departures import departures
from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    InputFlags,
    LogprobFlags,
    MemoryFlags,
    ModelFlags,
    OutputFlags,
    PromptFlags,
    SampleFlags,
    SamplingFlags,
    SlotFlags,
    StopFlags,
    StrictFlags,
)
from longdraft.cli.flags.load import EngineFlags, draft_options, engine_for, obey_list_devices
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.prompt import read_question, user_message
from longdraft.cli.flags.ranks import RankFlags, joined
from longdraft.cli.flags.request import FlagRequests
from longdraft.cli.flags.saving import CacheFlags, RecoveryFlags, SaveFlags
from longdraft.cli.terminal.messages import note
from longdraft.cli.terminal.printer import ReplyPrinter
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.chat.sandbox import sandbox
from longdraft.runtime.llm_engine import RUN_SNAPSHOTS, Workload
from longdraft.runtime.requests.vote import Vote
from longdraft.runtime.runs.saving import make_header
from longdraft.runtime.storage.run_file import RunFile, refuse_existing
from longdraft.runtime.worker.job import Job


@with_flag_groups
def run(
    source: ModelFlags,
    given: InputFlags,
    prompt: PromptFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
    sample_flags: SampleFlags,
    slots: SlotFlags,
    draft: DraftFlags,
    memory: MemoryFlags,
    devices: DeviceFlags,
    rank_flags: RankFlags,
    saving: SaveFlags,
    cache: CacheFlags,
    recovery: RecoveryFlags,
    output: OutputFlags,
    strictness: StrictFlags,
    logprobs: LogprobFlags,
    config: ConfigFlags,
    typed: Typed,
) -> None:
    """Write one reply to a prompt. Piped input goes before the prompt."""
    obey_list_devices(devices)  # before standard input is read
    draft_options(draft)  # these refuse what they can before a download
    has_samples, count = bool(sample_flags.fields()), sample_flags.samples
    if has_samples and saving.save:
        raise BadInput("A run file holds one reply, so --save cannot be used with --samples. Use `longdraft batch`.")
    if slots.slots is not None and not has_samples:
        note(f"{typed.settings.origins()['--parallel']['from']} has no effect without --samples")
    flags = EngineFlags(source, draft, memory, devices)
    with ExitStack() as held:
        ranks = held.enter_context(joined(rank_flags, flags))
        question, prompt_cache = read_question(prompt, user_message(prompt, given)), cache.resolved()
        if saving.save:
            refuse_existing(saving.save)
        engine = held.enter_context(engine_for(flags, recovery.recovers, ranks=ranks))
        requests = FlagRequests(engine, prompt, logprobs.shown_in(output), question, typed)
        request, parsing = requests.build(question, stop, sampling)
        if strictness.strict and request.schema is None:
            note("--strict has no effect without a JSON schema")
        sandbox.close()  # a run can take hours, and has only this one prompt
        engine.departures = departures(engine, request.sampling, prompt, typed)
        snapshots = RUN_SNAPSHOTS if saving.save or prompt_cache or count > 1 else 0
        workload = Workload(
            len(request.prompt) + 1,
            snapshots=snapshots,
            slots=slots.wanted if count > 1 else 1,
            most_slots=count,
            on_disk=None if saving.no_history else "prompts",
        )
        engine.plan_memory(workload, request.seed)
        request = request.shifting_at(engine.context)
        job = Job(request, engine.drafts.drafting, prompt_cache=prompt_cache)
        origins = typed.settings.origins(omit_command_line=True)
        if has_samples:
            vote = None if sample_flags.vote is None else Vote(sample_flags.vote, count)
            replies = sampled_replies(engine, job, parsing, count, vote)
            print_samples(replies, vote, output, strictness, {"settings": origins} if origins else {})
            return
        run_file = None
        if saving.save:
            header = make_header(engine, request, parsing)
            run_file = held.enter_context(closing(RunFile.create(saving.save, header, engine.tokenizer.piece)))
        printer = ReplyPrinter(engine.collector(request, parsing), output, origins)
        print_reply(engine, job, printer, strictness, run_file, saves_stopped=not saving.no_history)

"""`longdraft inspect`: what a model file is, and the memory plan for the given flags."""

import json
from collections import Counter
from dataclasses import dataclass, fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, NamedTuple

from longdraft.cli.commands.chat.command import CHAT_FLAGS
from longdraft.cli.flags.attachments import read_attachments
from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import (
    DeviceFlags,
    DraftFlags,
    InputFlags,
    LogprobFlags,
    MemoryFlags,
    ModelFlags,
    OutputFlags,
    PromptFlags,
    SamplingFlags,
    SlotFlags,
    StopFlags,
)
from longdraft.cli.flags.load import EngineFlags, load_options
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.prompt import given_template, read_question, typed_prompt
from longdraft.cli.flags.saving import CacheFlags, RecoveryFlags, SaveFlags
from longdraft.cli.terminal.messages import note, write
from longdraft.cli.terminal.tables import captioned_table, paragraph
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.lora import adapted_name
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import check_tokenizer
from longdraft.gguf_loader.tokenizers.vocabulary import Vocabulary
from longdraft.runtime.chat.chat_input import ChatInput
from longdraft.runtime.config.model_files import open_target
from longdraft.runtime.config.names import COMMAND_LINE
from longdraft.runtime.config.options import MODEL, LoadOptions
from longdraft.runtime.config.prepare import PreparedModel, find_machine
from longdraft.runtime.doctor.card_check import with_checked_cards
from longdraft.runtime.llm_engine import RUN_SNAPSHOTS, TURN_SNAPSHOTS
from longdraft.runtime.models.heads.sidecars import MTP, has_mtp_head, sidecar_kind
from longdraft.runtime.models.model import ARCHITECTURES
from longdraft.runtime.models.synthetic import synthetic
from longdraft.runtime.options import GenerateOptions
from longdraft.runtime.planning import plan_report
from longdraft.runtime.planning.devices import Machine
from longdraft.runtime.planning.machines import assumed_hosts, assumed_machine, this_machine
from longdraft.runtime.planning.plan import Plan
from longdraft.runtime.requests.fields import names_for_errors
from longdraft.runtime.storage.run_record import is_run_file
from longdraft.runtime.wording import counted, defused, mebibytes

_PLAN_CAPTION = (
    "Memory use on each device: caches are the KV cache and any recurrent state, buffers are the compute buffers, "
    "graphs are the captured graphs, program is longdraft itself, and free is what the device has before loading."
)


@dataclass(frozen=True)
class InspectFlags:
    assumed: Annotated[
        str | None, flag("--assume-devices", "Plan for GPUs with this much free memory each.", value="48G,...")
    ] = None
    assumed_hosts: Annotated[
        str | None,
        flag("--assume-hosts", "Plan for --distributed, given RAM+GPU+GPU for each host.", value="64G+24G,..."),
    ] = None
    shapes: Annotated[
        str | None,
        flag("--synthetic", f"Plan for a model with the shapes of one of: {', '.join(synthetic.REAL)}.", value="NAME"),
    ] = None
    for_turns: Annotated[
        bool, flag(CHAT_FLAGS, "Plan for a chat or a batch, whose state snapshots take more memory.")
    ] = False


def _facts(file: ModelFile) -> dict[str, Any]:
    tensors, types = file.tensors.values(), Counter[str]()
    for tensor in tensors:
        types[tensor.type] += tensor.nbytes
    sidecar, name = sidecar_kind(file), file.architecture
    return {
        "path": str(file.path),
        "name": file.value("general.name", str, ""),
        "architecture": name,
        "parameters": sum(tensor.rows * tensor.shape[-1] for tensor in tensors),
        "bytes": types.total(),
        "types": dict(types.most_common()),
        "shards": len({file.path, *(tensor.path for name, tensor in file.tensors.items() if not adapted_name(name))}),
        "layers": file.value(f"{name}.block_count", int, 0),
        "context": file.value(f"{name}.context_length", int, 0),
        "vocabulary": len(file.array("tokenizer.ggml.tokens", str, [])),
        "template": file.value("tokenizer.chat_template", str, "") or None,
        "holds": [MTP] if has_mtp_head(file) and not sidecar else [],
        "serves_as": [sidecar] if sidecar else [MODEL] * (name in ARCHITECTURES),
    }


def _labelled(lines: dict[str, str]) -> str:
    return "\n".join(f"{label:<18}{value}" for label, value in lines.items())


def _as_text(facts: dict[str, Any]) -> str:
    template, place = facts["template"], "" if facts["on_disk"] else ", not on this machine"
    lines = {
        "file": f"{facts['path']}, {counted(facts['shards'], 'shard')}{place}",
        "name": facts["name"] or "none",
        "architecture": f"{facts['architecture']}, {counted(facts['layers'], 'layer')}",
        "size": f"{counted(facts['parameters'], 'parameter')}, {mebibytes(facts['bytes'])} MiB",
        "weight types": ", ".join(f"{name} {mebibytes(size)} MiB" for name, size in facts["types"].items()),
        "trained context": counted(facts["context"], "token"),
        "vocabulary": counted(facts["vocabulary"], "token"),
        "chat template": f"{counted(len(template), 'character')} of Jinja" if template else "none",
        "built-in drafter": ", ".join(f"an MTP head (--spec-type {kind})" for kind in facts["holds"]) or "none",
        "usable with -md": ", ".join(f"yes (--spec-type {kind})" for kind in facts["serves_as"]) or "no",
    }
    return _labelled(lines)


def _origins_as_text(origins: dict[str, dict[str, Any]]) -> list[str]:
    """Nothing, if every setting was typed."""
    if all(origin["source"] == "flag" for origin in origins.values()):
        return []
    rows = [
        {
            "flag": name,
            "value": "on" if origin["value"] is True else f"{origin['value']!s:.100}",
            "set by": "the command line" if origin["source"] == "flag" else origin["from"],
        }
        for name, origin in origins.items()
    ]
    return [captioned_table("The settings that are not defaults:", rows)]


def _plan_as_text(plan: Plan, shows_slots: bool) -> str:
    lines = {
        "planned context": counted(plan.target.settings.context, "token"),
        "model runs on": plan_report.placement(plan.target),
    }
    if plan.drafter:
        lines["drafter runs on"] = plan_report.placement(plan.drafter)
    if shows_slots:
        lines["parallel slots"] = plan_report.slots_line(plan)
    return _labelled(lines)


def _assumed(flags: InspectFlags) -> Machine | None:
    if flags.assumed and flags.assumed_hosts:
        raise BadInput("--assume-hosts already lists each host's GPUs. Leave out --assume-devices.")
    if flags.assumed_hosts:
        return assumed_hosts(flags.assumed_hosts)
    return assumed_machine(flags.assumed) if flags.assumed else None


class _Question(NamedTuple):
    chat: ChatInput
    template: str | None


def _question(prompt: PromptFlags, given: InputFlags) -> _Question | None:
    """Only a prompt from files can be long enough to matter. Standard input is never read."""
    files = [path for path in (*(given.attach or ()), prompt.file, prompt.messages) if path]
    if not files or not all(path.is_file() for path in files):
        return None
    parts = [*read_attachments("--attach", given.attach or []), typed_prompt(prompt, given)]
    return _Question(read_question(prompt, "\n\n".join(filter(None, parts)) or None), given_template(prompt))


def _checked_prompt(prepared: PreparedModel, question: _Question, context: int) -> str:
    builder = replace(prepared.builder(question.template), context=context, note=lambda _: None)
    request, _ = builder.build(question.chat, GenerateOptions(seed=0), names_for_errors())
    return f"The prompt has {counted(len(request.prompt), 'token')}, so it fits the context."


@with_flag_groups
def inspect(
    source: ModelFlags,
    given: InputFlags,
    memory: MemoryFlags,
    devices: DeviceFlags,
    draft: DraftFlags,
    own: InspectFlags,
    slots: SlotFlags,
    prompt: PromptFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
    saving: SaveFlags,
    cache: CacheFlags,
    recovery: RecoveryFlags,
    output: OutputFlags,
    logprobs: LogprobFlags,
    config: ConfigFlags,
    typed: Typed,
) -> None:
    """Describe a model, and say whether it fits in memory. No weights are loaded."""
    assumed = _assumed(own)
    if devices.list_devices:
        print(plan_report.device_list(assumed or this_machine(devices.backend, note)))
        return
    options = load_options(EngineFlags(source, draft, memory, devices))
    machine = assumed or find_machine(options, COMMAND_LINE)
    if given.text and given.text.lower().endswith(".gguf"):
        raise BadInput(f"{given.text!r:.80}: unexpected; a model goes after -m.")
    if given.text and is_run_file(Path(given.text)):
        raise BadInput(f"{given.text:.200} is a saved run. Read it with `longdraft show`, or check it with `verify`.")
    if typed & {each.name for group in (given, prompt, stop, sampling) for each in fields(group)} or given.text:
        note("the prompt, stop and sampling flags have no effect on the plan")
    question = _question(prompt, given)
    with TemporaryDirectory() as name:  # for headers that stand for files which are not on this machine
        folder, wanted = Path(name), replace(options.source, headers_in=Path(name))
        if own.shapes:
            if wanted.path or wanted.repo:
                raise BadInput("--synthetic makes its own model. Leave out -m and -hf.")
            wanted = replace(
                wanted, path=synthetic.write_header(folder / own.shapes, *synthetic.real_model(own.shapes))
            )
        snapshots = RUN_SNAPSHOTS if saving.save or cache.prompt_cache else 0
        if own.for_turns or slots.slots is not None:
            snapshots = TURN_SNAPSHOTS
        try:
            _report(replace(options, source=wanted), machine, snapshots, slots, output, typed, question)
        except BadInput as error:
            error.args = (str(error).replace(f"{folder}/", ""),)
            raise


def _report(
    options: LoadOptions,
    machine: Machine,
    snapshots: int,
    slots: SlotFlags,
    output: OutputFlags,
    typed: Typed,
    question: _Question | None,
) -> None:
    file, headers = open_target(options.source, COMMAND_LINE), f"{options.source.headers_in}/"
    facts = _facts(file) | {"plan": None, "settings": typed.settings.origins()}
    facts |= {"path": str(file.path).removeprefix(headers), "on_disk": not str(file.path).startswith(headers)}
    sections = [_as_text(facts), *_origins_as_text(typed.settings.origins())]
    try:
        prepared = PreparedModel(options, COMMAND_LINE, file)
        check_tokenizer(file)
        Vocabulary.read(file)
        wanted_slots = 1 if slots.slots is None else slots.wanted
        offered = with_checked_cards(prepared.plan_inputs_on(machine, snapshots), options.backend, COMMAND_LINE, None)
        plan, plan_inputs = prepared.plan(offered, wanted_slots)
        facts["plan"] = plan_report.plan_fields(plan)
        sections.append(_plan_as_text(plan, shows_slots=slots.slots is not None))
        if plan.fits():  # Otherwise the error shows the table.
            sections.append(f"{paragraph(_PLAN_CAPTION)}\n{plan_report.plan_table(plan)}")
            sections += map(paragraph, plan_report.offload_lines(plan.target))
        if question and plan.fits():
            sections.append(_checked_prompt(prepared, question, plan.target.settings.context))
        sections.append(plan_report.fit_verdict(plan, plan_inputs))
        plan_report.accept(plan, plan_inputs)
    except BadInput as error:  # what the file is still stands, though it cannot run
        facts["error"] = str(error).replace(headers, "")
        if facts["plan"] is None:
            sections.append("The model cannot run with these flags, so there is no memory plan.")
        raise
    finally:
        write((json.dumps(facts) if output.json or output.jsonl else defused("\n\n".join(sections))) + "\n")

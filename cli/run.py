"""`longdraft run`: one reply to one prompt."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import typer

from cli import plan_report
from cli.draft_plan import named_kinds, plan_drafts
from cli.flags import (
    DeviceFlags,
    DraftFlags,
    MemoryFlags,
    ModelFlags,
    OutputFlags,
    PromptFlags,
    SamplingFlags,
    StopFlags,
)
from cli.messages import INTERRUPTED, note
from cli.models import open_target
from cli.parsing import with_flag_groups
from cli.prompt import encode_prompt, find_template, read_question
from cli.reply import Reply
from cli.request import make_request, read_schema
from cli.wishes import find_machine, longest_context, make_wishes
from gguf_loader.tokenizer import Tokenizer
from runtime.chat.markup import is_thinking
from runtime.chat.transcript import Reading
from runtime.execution.plan import make_plan
from runtime.models.model import Model


@with_flag_groups
def run(
    source: ModelFlags,
    prompt: PromptFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
    draft: DraftFlags,
    memory: MemoryFlags,
    devices: DeviceFlags,
    output: OutputFlags,
) -> None:
    """Write one reply to -p, -f or piped input."""
    if devices.list_devices:
        print(plan_report.device_list(find_machine(devices, draft)))
        return
    kinds, question, schema = named_kinds(draft), read_question(prompt), read_schema(prompt, stop)
    target = Model.read(open_target(source))
    drafts, template = plan_drafts(target, kinds, draft, source), find_template(prompt, target.file)
    tokenizer, longest = Tokenizer(target.file), longest_context(target, memory)
    ids = encode_prompt(question, prompt, template, tokenizer, longest)
    request = make_request(ids, target.file, tokenizer.vocabulary.ends, stop, sampling, prompt.escape)
    request.check(longest)
    thinking, constraint = is_thinking(ids, tokenizer), None
    if schema is not None:
        from runtime.generation.constraint import Constraint

        constraint = Constraint(schema, tokenizer, target.wiring.vocabulary, thinking if template else bool(thinking))
        if question.tools:
            note("with a JSON schema the answer is JSON, so no tool can be called")
    form = prompt.reasoning_format if template or prompt.reasoning_format != "auto" else "none"
    reading = Reading(form, thinking, None if constraint else question.tools)

    wishes = make_wishes(find_machine(devices, draft), target, drafts.model, devices, memory, draft)
    wishes = replace(wishes, shortest_context=len(ids) + 1)
    plan = make_plan(wishes)
    plan_report.accept(plan, wishes)
    if (room := plan.target.settings.context - len(ids)) < (request.max_tokens or 0):
        note(f"the context has room for {room} tokens, fewer than -n; raise -c to get them all")

    from cli import assemble  # these import torch, which takes seconds; all that can be refused has been by now
    from runtime.generation.loop import Generation

    engine, drafter = assemble.load(plan, devices.threads, drafts, draft, request.sampling)
    generation, reply = (
        Generation(engine, request, tokenizer.piece, drafter, constraint),
        Reply(request, reading, output.json),
    )
    with _gentle_interrupt(generation.interrupt, once=lambda: bool(reply.tokens)):
        reason = reply.print(generation.events())
    if reason == "interrupt":
        raise typer.Exit(INTERRUPTED)


@contextmanager
def _gentle_interrupt(request_end: Callable[[], None], once: Callable[[], bool]) -> Iterator[None]:
    """Once there is text to lose, the first Ctrl-C lets the step finish. Any other stops the run at once."""

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if not once():
            raise KeyboardInterrupt
        request_end()

    before = signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)

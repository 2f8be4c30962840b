"""`longdraft run`: one reply to one prompt."""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import typer

from cli.draft_plan import MODEL, plan_drafts
from cli.flags import DraftFlags, ModelFlags, OutputFlags, PromptFlags, SamplingFlags, StopFlags
from cli.messages import INTERRUPTED, note
from cli.parsing import with_flag_groups
from cli.prompt import read_prompt
from gguf_loader.errors import BadInput


@with_flag_groups
def run(
    model: ModelFlags,
    prompt: PromptFlags,
    stop: StopFlags,
    sampling: SamplingFlags,
    draft: DraftFlags,
    output: OutputFlags,
) -> None:
    """Write one reply to -p, -f or piped input."""
    if bool(model.model) == bool(model.hf_repo):
        raise BadInput("Name one model: a file with -m, or a repository with -hf.")
    if draft.draft_model and draft.draft_repo:
        raise BadInput("Name one draft model: a file with -md, or a repository with -hfd.")
    plan, text = plan_drafts(draft), read_prompt(prompt)

    from cli import assemble  # these import torch, which takes seconds
    from cli.reply import Reply
    from gguf_loader.tokenizer import Tokenizer
    from runtime.drafters.small_model import check_vocabulary
    from runtime.generation.loop import Generation

    file = assemble.open_model(model.model, model.hf_repo)
    draft_file = assemble.open_model(draft.draft_model, draft.draft_repo) if MODEL in plan else None
    if draft_file:
        check_vocabulary(file, draft_file)
    settings, tokenizer = assemble.engine_settings(file, model), Tokenizer(file)
    ids = assemble.encode_prompt(text, prompt, file, tokenizer, settings.context)
    request = assemble.make_request(ids, file, tokenizer.vocabulary.ends, stop, sampling, not prompt.no_escape)
    request.check(settings.context)
    if len(ids) + (request.max_tokens or 0) > settings.context:
        note(f"the context has room for {settings.context - len(ids)} tokens, fewer than -n; raise -c to get them all")

    engine = assemble.load_engine(file, model, settings, request.sampling)
    drafter = assemble.load_drafter(plan, draft, draft_file, engine, request.sampling)
    generation, reply = Generation(engine, request, tokenizer.piece, drafter), Reply(request, output.json)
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

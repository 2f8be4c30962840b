"""The API's side of saved runs: reading, resuming, forking and verifying them."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.api.keywords import File, absolute_path, naming_keywords
from longdraft.runtime.api.replies import Reply
from longdraft.runtime.api.request_group import OpenSample
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.runs.forking import Changes, Fork
from longdraft.runtime.runs.reading import RunReader
from longdraft.runtime.runs.saving import make_header, record_resume
from longdraft.runtime.runs.verifying import Verifier
from longdraft.runtime.storage.run_file import RunFile, refuse_existing
from longdraft.runtime.storage.run_record import RunRecord


def read_run(path: File, model: File | None = None) -> Reply:
    """The reply in a run file so far, with no weights loaded. A file of version 1 needs its model's GGUF file."""
    with naming_keywords():
        record = RunRecord.read(absolute_path(path, "path"))

        def open_model() -> ModelFile:
            return ModelFile.open(absolute_path(model or record.header.flags.get("-m"), "model"))

        return Reply(**RunReader(record, open_model).fields())


def resumed_sample(engine: LLMEngine, path: File, max_tokens: int | None, answer_now: bool) -> OpenSample:
    if max_tokens is not None and type(max_tokens) is not int:
        raise BadInput(f"max_tokens must be a whole number, but it is {max_tokens!r:.40}.")
    with naming_keywords():
        record = RunRecord.read(absolute_path(path, "path"))
        fork = Fork.at_end(engine, record, max_tokens, answer_now)
        job = fork.job()

    def reopen() -> RunFile:
        with ExitStack() as held:
            run_file = held.enter_context(closing(RunFile.open(record.path)))
            if run_file.record.bytes_read != record.bytes_read:
                raise BadInput(f"{record.path} has just been written to. Try again.")
            record_resume(run_file, make_header(engine, job.request, fork.parsing, record.header.batch))
            held.pop_all()
        return run_file

    return OpenSample(job, engine.collector(job.request, fork.parsing), None if record.covers(max_tokens) else reopen)


def forked_sample(engine: LLMEngine, path: File, at: int, save: File | None, changes: Changes) -> OpenSample:
    if type(at) is not int:
        raise BadInput(f"at must be a whole number, but it is {at!r:.40}.")
    with naming_keywords():
        fork = Fork(engine, RunRecord.read(absolute_path(path, "path")), at, changes)
        job = fork.job_beside_original()
        sample = OpenSample(job, engine.collector(job.request, fork.parsing))
        if save is not None:
            refuse_existing(new := absolute_path(save, "save"))
            sample.open_run_file = partial(fork.create_file, new, job.request)
    return sample


@contextmanager
def verifying(engine: LLMEngine, path: Path, logprobs: int | None) -> Iterator[tuple[Verifier, OpenSample]]:
    """The caller runs the sample. A sound run then gets its logprobs."""
    with naming_keywords(), ExitStack() as held:
        run_file = None if logprobs is None else held.enter_context(closing(RunFile.open(path)))
        verifier = Verifier(engine, run_file.record if run_file else RunRecord.read(path), logprobs)
        yield verifier, OpenSample(verifier.job(), verifier)
        if run_file and verifier.result().first_difference is None:
            verifier.add_logprobs(run_file)

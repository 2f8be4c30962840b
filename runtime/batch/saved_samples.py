"""Gives each sample of a batch a run file, and goes on from the one that an earlier run began."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note
from longdraft.runtime.batch.items import Item
from longdraft.runtime.batch.samples import Sample, Samples
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.saved_runs import make_header, reaches_a_stop, record_resume
from longdraft.runtime.storage.files import Lines
from longdraft.runtime.storage.fingerprint import Fingerprint
from longdraft.runtime.storage.run_file import Header, RunFile


class SavedSamples:
    def __init__(self, engine: LLMEngine, samples: Samples, journal_of: Callable[[Item, int], Lines]) -> None:
        """`journal_of` opens the lines of an item's sample. They are empty if it was never begun."""
        self._engine = engine
        self._samples = samples
        self._journal_of = journal_of

    def of(self, item: Item) -> Iterator[Sample]:
        """Each opens its run file as it is taken."""
        samples = list(self._samples.of(item))
        origin = self._samples.origin(item) | {"key": item.key, "template": self._samples.template_hash(item)}
        for index, sample in enumerate(samples):
            header = make_header(self._engine, sample.job.request, sample.collector.parsing, origin)
            run_file = _run_file(self._journal_of(item, index), item, header)
            request = run_file.header.request
            done = tuple(run_file.tokens[: request.max_tokens])
            try:
                request.check(self._engine.context, len(done))
            except BadInput:
                run_file.close()
                raise
            sample = self._samples.for_request(request, sample.collector.parsing)
            sample.collector.on_event = run_file.append
            has_stopped = reaches_a_stop(self._engine, request, sample.collector.parsing, done)
            yield sample._replace(job=replace(sample.job, done=done, has_stopped=has_stopped), run_file=run_file)


def _run_file(journal: Lines, item: Item, header: Header) -> RunFile:
    """The one that was begun, if nothing but its limit and its speed has changed."""
    if any(journal.lines()):
        run_file = RunFile.read(journal)
        if not Fingerprint.of(header).difference(Fingerprint.of(run_file.header)):
            if run_file.damage:
                note(run_file.damage)
            request = replace(run_file.header.request, max_tokens=header.request.max_tokens)
            record_resume(run_file, replace(header, request=request))
            return run_file
        note(f"id {item.key:.80} was begun with other settings, so its {len(run_file.tokens):,} tokens are made again")
        journal.clear()
    return RunFile.begin(journal, header)

"""Gives each sample of a batch a run file, and goes on from the one that an earlier run began."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note
from longdraft.runtime.batch.items import Item
from longdraft.runtime.batch.samples import Sample, Samples
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.runs.saving import make_header, record_resume
from longdraft.runtime.storage.files import Lines
from longdraft.runtime.storage.fingerprint import Fingerprint
from longdraft.runtime.storage.run_file import RunFile
from longdraft.runtime.storage.run_header import Header


class SavedSamples:
    def __init__(self, engine: LLMEngine, samples: Samples, journal_of: Callable[[Item, int], Lines]) -> None:
        """`journal_of` opens the lines of an item's sample. They are empty if it was never begun."""
        self._engine = engine
        self._samples = samples
        self._journal_of = journal_of

    def of(self, item: Item, related: Sequence[ReplyCollector] = ()) -> Iterator[Sample]:
        """Each opens its run file as it is taken."""
        samples = list(self._samples.of(item, related))
        origin = self._samples.origin(item) | {"key": item.key, "template": self._samples.template_hash(item)}
        for index, sample in enumerate(samples):
            header = make_header(self._engine, sample.job.request, sample.collector.parsing, origin)
            run_file = _run_file(self._journal_of(item, index), item, header)
            request, done = run_file.record.header.request, max(run_file.record.tokens, sample.job.done, key=len)
            try:
                saved = self._samples.for_request(request, sample.collector.parsing, list(done))
            except BadInput:
                run_file.close()
                raise
            saved.collector.on_event = partial(run_file.append, self._engine.tokenizer.piece)
            yield saved._replace(run_file=run_file, vote=sample.vote)


def _run_file(journal: Lines, item: Item, header: Header) -> RunFile:
    """The one that was begun, if nothing but its limit and its speed has changed."""
    if any(journal.lines()):
        run_file = RunFile.read(journal)
        record = run_file.record
        if not Fingerprint.of(header).difference(Fingerprint.of(record.header)):
            if record.damage:
                note(record.damage)
            request = replace(record.header.request, max_tokens=header.request.max_tokens)
            record_resume(run_file, replace(header, request=request))
            return run_file
        note(f"id {item.key:.80} was begun with other settings, so its {len(record.tokens):,} tokens are made again")
        journal.clear()
    return RunFile.begin(journal, header)

"""Gives each sample of a batch a run file, and goes on from the one that an earlier run began."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from longdraft.cli.terminal.messages import note
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.batch.items import Item
from longdraft.runtime.batch.origins import Origins
from longdraft.runtime.batch.samples import Sample, Samples
from longdraft.runtime.llm_engine import Prepared
from longdraft.runtime.storage.files import Lines
from longdraft.runtime.storage.run_file import Header, RunFile
from longdraft.runtime.storage.saved_runs import compared, make_header


class SavedSamples:
    def __init__(
        self, prepared: Prepared, samples: Samples, origins: Origins, journal_of: Callable[[Item, int], Lines]
    ) -> None:
        """`journal_of` opens the lines of an item's sample. They are empty if it was never begun."""
        self._prepared = prepared
        self._samples = samples
        self._origins = origins
        self._journal_of = journal_of

    def of(self, item: Item) -> Iterator[Sample]:
        """Each opens its run file as it is taken."""
        for index, sample in enumerate(self._samples.of(item)):
            origin = self._origins.of(item) | {"key": item.key, "template": self._samples.template_hash(item)}
            header = make_header(self._prepared, sample.job.request, sample.parsing, origin)
            run_file = _run_file(self._journal_of(item, index), item, header)
            request = run_file.header.request
            done = tuple(run_file.tokens[: request.max_tokens])
            try:
                request.check(self._prepared.context, len(done))
            except BadInput:
                run_file.close()
                raise
            sample = self._samples.for_request(request, sample.parsing)
            yield sample._replace(job=replace(sample.job, done=done), run_file=run_file)


def _run_file(journal: Lines, item: Item, header: Header) -> RunFile:
    """The one that was begun, if nothing but its limit and its speed has changed."""

    def deciding(of: Header) -> tuple[object, ...]:
        # A schema's grammar follows from the schema, and some run files hold none. Nor do all hold a date.
        grammar = of.request.grammar if of.request.schema is None else None
        return (
            replace(of.request, prompt=[], max_tokens=None, grammar=grammar, template_date=None),
            of.flags.get("-ctk"),
            of.flags.get("-ctv"),
        )

    if any(journal.lines()):
        record = RunFile.read(journal)
        stored, now = ((each.batch or {}).get("template") for each in (record.header, header))
        if deciding(record.header) == deciding(header) and stored in (now, None):  # older run files have none
            if record.damage:
                note(record.damage)
            request = replace(record.header.request, max_tokens=header.request.max_tokens)
            record.go_on(compared(replace(header, request=request), record.header))
            return record
        note(f"id {item.key:.80} was begun with other settings, so its {len(record.tokens):,} tokens are made again")
        journal.clear()
    return RunFile.begin(journal, header)

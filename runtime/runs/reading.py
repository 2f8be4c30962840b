"""Reads the reply in a run file, with no weights."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.generation.events import Finished, Stats, Token
from longdraft.runtime.request import Request
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.storage.files import is_being_written
from longdraft.runtime.storage.run_record import RunRecord
from longdraft.runtime.text_stream import TextStream

_FOLLOW_SECONDS = 0.1


class TokenTexts:
    """Gives recorded tokens the text that the worker gave them."""

    def __init__(self, request: Request, piece: Callable[[int], bytes]) -> None:
        self._ends = request.ends
        self._piece = piece
        self._stream = TextStream(request.stops)

    def with_text(self, token: Token) -> Token:
        return replace(token, text="" if token.id in self._ends else self._stream.push(self._piece(token.id)))

    def flush(self) -> str:
        return self._stream.flush()


class RunReader:
    def __init__(self, record: RunRecord, open_model: Callable[[], ModelFile]) -> None:
        """`open_model` is called only if the file lacks the text of a token, as one of version 1 does."""
        self.record = record
        self._open_model = open_model

    def piece(self, token: int) -> bytes:
        if token in self.record.pieces:
            return self.record.pieces[token]
        if token < 0:
            raise BadInput(f"{self.record.path} is damaged: it holds a token id that the model does not have.")
        return self._tokenizer.piece(token)

    def events(self, follows: bool = False) -> Iterator[Token | Finished]:
        """With `follows`, they go on for as long as a process writes to the file."""
        record, texts, count = self.record, TokenTexts(self.record.header.request, self.piece), 0
        while True:
            is_live = follows and is_being_written(record.path)
            if follows:
                record.read_more()
            yield from map(texts.with_text, record.tokens[count:])
            count = len(record.tokens)
            if not is_live:
                break
            time.sleep(_FOLLOW_SECONDS)
        yield replace(record.ending or Finished("interrupt", "", Stats("")), text=texts.flush())

    def collector(self, reasoning_format: str | None = None) -> "RecordedReply":
        parsing = ParseSettings.restored(self.record.header.reading)
        return RecordedReply(self, replace(parsing, format=reasoning_format or parsing.format))

    def fields(self, span: slice | None = None) -> dict[str, Any]:
        """Those of `--json`. With a span, the texts and the lists are those of its tokens."""
        events, collector = list(self.events()), self.collector()
        first, end, _ = (span or slice(None)).indices(len(self.record.tokens))
        for event in events[:first]:
            collector.take(event)
        before = collector.fields()
        for event in events[first : None if end == len(self.record.tokens) else end]:
            collector.take(event)
        fields = collector.fields()
        growing = "text", "reasoning", "raw_text", "tool_calls", "tool_call_errors", "tokens", "logprobs", "forced"
        return fields | {name: fields[name][len(before.get(name, ())) :] for name in growing if name in fields}

    def least_likely(self, count: int, span: slice | None = None) -> list[Token]:
        """The sampled tokens to which the model gave the lowest probability, the lowest first."""
        if self.record.header.request.logprobs is None:
            path = self.record.path
            raise BadInput(f"{path} has no logprobs. Add them with `longdraft verify {path} --logprobs 1`.")
        sampled = [token for token in self.record.tokens[span or slice(None)] if not token.is_forced]
        return sorted(sampled, key=lambda token: token.logprobs.own if token.logprobs else 0)[:count]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        path = self.record.path
        try:
            file = self._open_model()
        except BadInput as error:
            raise BadInput(f"{path} holds only token ids, so reading it takes its model. {error}") from error
        if file.identity != self.record.header.model:
            raise BadInput(f"{path} was made with another model than {file.path}. Name that model with -m.")
        return Tokenizer(file)


class RecordedReply(ReplyCollector):
    """The `stop_reason` of a run that is still going on, or that has crashed, is None."""

    def __init__(self, reader: RunReader, parsing: ParseSettings) -> None:
        header = reader.record.header
        provenance = header.reported_provenance or header.provenance.report() | {"release": header.release}
        super().__init__(header.request, parsing, reader.piece, provenance)
        self._record = reader.record

    def fields(self, error: Exception | None = None) -> dict[str, Any]:
        fields, ending = super().fields(error), self._record.ending
        if not error:
            fields.pop("error", None)
        return fields | {"stop_reason": ending.reason if ending else None}

"""Checks a run file's tokens against the model. The run is generated again, with those tokens as its drafts."""

from dataclasses import dataclass, replace
from itertools import takewhile

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note_once
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.chat.reply_parser import Piece
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.drafters.settings import DraftSettings
from longdraft.runtime.generation.events import Event, Finished, Token
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.options import MAX_LOGPROBS
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.runs.saving import check_ids, check_model, make_header, parsing_of
from longdraft.runtime.storage.run_file import RunFile
from longdraft.runtime.storage.run_record import RunRecord
from longdraft.runtime.worker.job import Job


class OtherArithmetic(BadInput):
    """The run's tokens came from other logits than this engine gives, so a difference would prove nothing."""


@dataclass(frozen=True)
class Verification:
    """What `verify` found. It has the fields of `longdraft verify --json`."""

    first_difference: int | None  # an index in the reply. It is None for a sound run.
    tokens: int  # in the run
    recorded: int | None = None  # the id at that index, if the file has one that can be read
    expected: int | None = None  # the id that the model gives there, if the reply has not ended before


class Verifier(ReplyCollector):
    """It takes the events of its job, and has that cancelled at the first difference."""

    def __init__(self, engine: LLMEngine, record: RunRecord, logprobs: int | None = None) -> None:
        """With `logprobs`, the tokens that the model gives have so many alternatives."""
        if logprobs is not None and not (type(logprobs) is int and 0 <= logprobs <= MAX_LOGPROBS):
            raise BadInput(f"--logprobs must be from 0 to {MAX_LOGPROBS}, but it is {logprobs!r:.40}.")
        check_model(engine, record)
        check_ids(engine, record, [])
        self._engine, self._record, self._logprobs = engine, record, logprobs
        self._recorded = [token.id for token in record.tokens_despite_damage()]
        self.length = max(len(self._recorded), record.claimed_length)
        self._differing: Token | None = None
        request = replace(record.header.request, max_tokens=self.length, logprobs=logprobs)
        super().__init__(request, ParseSettings(), engine.tokenizer.piece)
        self.request.check(engine.longest, len(self._recorded))
        self.context = self.request.context_needed(len(self._recorded))

    def job(self) -> Job:
        """The engine must have its plan."""
        self._refuse_other_arithmetic()
        self.request.check(self._engine.context, len(self._recorded))
        vocabulary = range(self._engine.target.architecture.vocabulary)
        drafts = tuple(takewhile(vocabulary.__contains__, self._recorded))
        return Job(self.request, DraftSettings(ngram=MAX_SPAN_ROWS - 1), expected=drafts)

    def take(self, event: Event) -> list[Piece]:
        """It keeps the tokens that agree, and parses nothing."""
        if isinstance(event, Finished):
            self.finished = event
        elif isinstance(event, Token) and not self._differing and self._agrees(event):
            self.tokens.append(event)
        elif isinstance(event, Token):
            self._differing = self._differing or event
            self.on_stop()
        return []

    def result(self) -> Verification:
        """For a job that has run to its end, or to the first difference."""
        index = len(self.tokens)
        if index == self.length:
            if self._record.damage:
                note_once(f"{self._record.path} has a damaged line, but its tokens are those of the model")
            return Verification(None, self.length)
        recorded = self._recorded[index] if index < len(self._recorded) else None
        return Verification(index, self.length, recorded, self._differing.id if self._differing else None)

    def add_logprobs(self, run_file: RunFile) -> None:
        """Write the file of a sound run anew, with the logprobs that the check has given."""
        assert self._logprobs is not None and len(self.tokens) == self.length
        run_file.replace_tokens(self.tokens, self._logprobs, self._engine.tokenizer.piece)

    def _agrees(self, token: Token) -> bool:
        """The file's text for the token must be right too, since `show` prints that."""
        piece = self._engine.tokenizer.piece(token.id)
        is_same = self._recorded[token.index : token.index + 1] == [token.id]
        return is_same and self._record.pieces.get(token.id, piece) == piece

    def _refuse_other_arithmetic(self) -> None:
        header, path = self._record.header, self._record.path
        now = make_header(self._engine, header.request, parsing_of(self._engine, header))
        if cause := now.provenance.difference(header.provenance):
            raise OtherArithmetic(
                f"{path} was made with another {cause}, so its tokens cannot be checked with this arithmetic. "
                f"Verify it with {f'longdraft {header.release}' if header.release else 'the release that made it'}, "
                "on the same kind of device."
            )
        if header.foreign_tokens:
            raise OtherArithmetic(
                f"The first {header.foreign_tokens:,} tokens of {path} were made with other arithmetic than the rest, "
                "so the run cannot be checked."
            )

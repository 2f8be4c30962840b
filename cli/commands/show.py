"""`longdraft show`: prints a saved run, with no weights loaded."""

import json
import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Annotated, Any

from longdraft.cli.flags.config import ConfigFlags
from longdraft.cli.flags.fields import flag
from longdraft.cli.flags.groups import DeviceFlags, DraftFlags, MemoryFlags, ModelFlags, OutputFlags
from longdraft.cli.flags.load import EngineFlags, model_source
from longdraft.cli.flags.parsing import Typed, with_flag_groups
from longdraft.cli.flags.saved_run import RunArgument
from longdraft.cli.flags.saving import merged_flags
from longdraft.cli.terminal.messages import note, say, write
from longdraft.cli.terminal.printer import ENDINGS, ReplyPrinter
from longdraft.cli.terminal.screen import Screen
from longdraft.cli.terminal.tables import table
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.chat.reply_parser import Text
from longdraft.runtime.config.model_files import open_target
from longdraft.runtime.config.names import COMMAND_LINE
from longdraft.runtime.generation.events import Token
from longdraft.runtime.requests.openai_format import logprobs_entry
from longdraft.runtime.runs.reading import RunReader
from longdraft.runtime.storage.files import is_being_written
from longdraft.runtime.storage.run_record import RunRecord
from longdraft.runtime.wording import counted, defused

_LINE_CHARACTERS = 100  # of the text after an index
_TOKENS_BEFORE = 8  # that are shown before an unlikely one


@dataclass(frozen=True)
class ShowFlags:
    path: RunArgument
    follow: Annotated[bool, flag("--follow", "Go on printing until the run stops.")] = False
    span: Annotated[
        str | None, flag("--tokens", "Show only the tokens from A up to B, as in 800:900 or -50:.", value="A:B")
    ] = None
    indices: Annotated[
        bool, flag("--indices", "Start each line with the index of its first token. With --tokens, list each token.")
    ] = False
    least_likely: Annotated[
        int | None, flag("--least-likely", "List the N sampled tokens with the lowest probability.", min=1)
    ] = None


@with_flag_groups
def show(own: ShowFlags, output: OutputFlags, source: ModelFlags, config: ConfigFlags, typed: Typed) -> None:
    """Print the thought and the answer of a saved run, even while it goes on. No weights are loaded."""
    span, record = _span(own.span), RunRecord.read(own.path)

    def open_model() -> ModelFile:
        given = EngineFlags(source, DraftFlags(), MemoryFlags(), DeviceFlags())
        return open_target(
            model_source(merged_flags(record.header, given, typed | {"draft_model"}).source), COMMAND_LINE
        )

    reader, wants_json = RunReader(record, open_model), output.json or output.jsonl
    if own.follow and (span or own.least_likely):
        deque(reader.events(follows=True), maxlen=0)  # These need the whole run.
    if span and (span.start or 0) > len(record.tokens):
        raise BadInput(f"--tokens {own.span} starts after the reply, which has {counted(len(record.tokens), 'token')}.")
    if wants_json and (span or own.least_likely):
        fields = reader.fields(span) | _least_likely_field(reader, own.least_likely, span)
        write(json.dumps(({"type": "summary"} if output.jsonl else {}) | fields) + "\n")
    elif own.least_likely:
        _print_table([_unlikely_row(reader, token) for token in reader.least_likely(own.least_likely, span)])
    elif span and own.indices:
        _print_table([_token_row(reader, token) for token in record.tokens[span]])
    elif span:
        _print([b"".join(reader.piece(token.id) for token in record.tokens[span]).decode(errors="replace")])
    elif own.indices and not wants_json:
        _print(_with_indices(event for event in reader.events(own.follow) if isinstance(event, Token)))
    else:  # As text, the thought stays in its place, with its tags.
        ReplyPrinter(reader.collector(None if wants_json else "none"), output, {}).take(reader.events(own.follow))
    if record.damage and not record.ending:  # With an ending, a resume has made the lost tokens again.
        note(record.damage)
    say(f"{counted(len(record.tokens), 'token')} | seed {record.header.request.seed} | {_state(record)}")


def _span(text: str | None) -> slice | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(-?[0-9]{1,18})?:(-?[0-9]{1,18})?", text.strip())):
        raise BadInput(f"--tokens must be a range such as 800:900, 800: or -50:, but it is {text!r:.40}.")
    start, stop = (None if end is None else int(end) for end in match.groups())
    if start is not None and stop is not None and 0 <= stop < start:
        raise BadInput(f"--tokens {text} ends before it starts.")
    return slice(start, stop)


def _state(record: RunRecord) -> str:
    if is_being_written(record.path):
        return "the run is going on"
    return ENDINGS[record.ending.reason] if record.ending else "the run was cut off"


def _print(texts: Iterable[str]) -> None:
    with closing(Screen(lambda: None)) as screen:
        for text in texts:
            screen.show(Text("answer", text))


def _print_table(rows: list[dict[str, Any]]) -> None:
    write(defused(table(rows)) + "\n")


def _with_indices(tokens: Iterable[Token]) -> Iterator[str]:
    """A long line is broken before a word. A token is never split, so each index is a place to fork."""
    column = 0
    for token in (token for token in tokens if token.text):
        if column > _LINE_CHARACTERS and token.text[0].isspace():
            yield "\n"
            column = 0
        yield token.text if column else f"{token.index:>7}  {token.text}"
        column = 0 if token.text.endswith("\n") else column + len(token.text)
    if column:
        yield "\n"


def _quoted(reader: RunReader, *ids: int) -> str:
    return repr(b"".join(map(reader.piece, ids)).decode(errors="backslashreplace"))


def _token_row(reader: RunReader, token: Token) -> dict[str, Any]:
    row = {"index": token.index, "id": token.id, "text": _quoted(reader, token.id)}
    if token.logprobs:
        row["probability"] = f"{math.exp(token.logprobs.own):.3g}"
    return row | {"forced": "yes"} if token.is_forced else row


def _unlikely_row(reader: RunReader, token: Token) -> dict[str, Any]:
    row = _token_row(reader, token)
    if token.logprobs and token.logprobs.top:
        row["likeliest"] = _quoted(reader, token.logprobs.top[0][0])
    before = reader.record.tokens[max(token.index - _TOKENS_BEFORE, 0) : token.index]
    return row | {"after": _quoted(reader, *(each.id for each in before))}


def _least_likely_field(reader: RunReader, count: int | None, span: slice | None) -> dict[str, Any]:
    if not count:
        return {}
    tokens = reader.least_likely(count, span)
    return {"least_likely": [{"index": x.index} | logprobs_entry(x.id, x.logprobs, reader.piece) for x in tokens]}

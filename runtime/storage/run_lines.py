"""The lines of a run file: their checksums, and the stored form of tokens."""

import json
import zlib
from collections.abc import Callable
from typing import Any

from longdraft.runtime.generation.events import Logprobs, Token

Line = dict[str, Any]


def _checksum(line: Line) -> str:
    return f"{zlib.crc32(json.dumps(line).encode()):08x}"


def sealed(line: Line) -> Line:
    return line | {"check": _checksum(line)}


def unseal(line: Any, needs_check: bool) -> bool:
    """Remove the line's checksum, and return whether the line is sound. Those of early releases have none."""
    if not isinstance(line, dict):
        return False
    if "check" not in line:
        return not needs_check
    return line.pop("check") in (None, _checksum(line))


def token_line(token: Token, piece: Callable[[int], bytes]) -> Line:
    """It also has the text of each id that it names, so that the file can be read without the model."""
    line: Line = {"at": token.index, "tokens": [token.id]}
    ids = [token.id]
    if token.is_forced:
        line["forced"] = True
    if token.logprobs:
        line["logprobs"] = [token.logprobs]
        ids += [each for each, _ in token.logprobs.top]
    return line | {"pieces": {str(each): _stored_piece(piece(each)) for each in ids}}


def _stored_piece(piece: bytes) -> str | list[int]:
    """A piece that is only part of a character is a list of its bytes, as in llama-server's /tokenize."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)


def tokens_in(line: Line, needs_logprobs: bool) -> list[Token]:
    """The list is empty if the line is spoiled. The tokens have no text."""
    try:
        at, ids = line["at"], line["tokens"]
        if not all(type(number) is int for number in (at, *ids)):
            return []
        logprobs = list(map(_logprobs, line["logprobs"])) if needs_logprobs else [None] * len(ids)
        pairs, is_forced = zip(ids, logprobs, strict=True), line.get("forced") is True
        return [Token(index, token, "", own, is_forced) for index, (token, own) in enumerate(pairs, at)]
    except (KeyError, TypeError, ValueError):
        return []


def _logprobs(stored: Any) -> Logprobs | None:
    own, top = stored
    return Logprobs(float(own), [(int(token), float(value)) for token, value in top])


def pieces_in(line: Line) -> dict[int, bytes]:
    """A line of version 1 has none."""
    try:
        stored = line["pieces"].items()
        return {int(token): x.encode() if isinstance(x, str) else bytes(list(x)) for token, x in stored}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}

"""The routes that tokenize and apply the chat template. They take both llama-server's fields and vLLM's."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from longdraft.server.errors import Overflow
from longdraft.server.served import Body, ServedModel


class _Tokenize(BaseModel, strict=True):
    content: str | list[Any] = ""
    prompt: str | None = None
    add_special: bool | None = Field(None, validation_alias=AliasChoices("add_special", "add_special_tokens"))
    parse_special: bool = True
    with_pieces: bool = False


class _Detokenize(BaseModel, strict=True):
    tokens: list[int] = []


def tokenize(served: ServedModel, body: Body) -> Body:
    request, tokenizer = _Tokenize.model_validate(body), served.tokenizer
    text = request.content if request.prompt is None else request.prompt
    # vLLM adds the BOS token unless it is told not to, and llama-server only if it is told to.
    adds_bos = request.prompt is not None if request.add_special is None else request.add_special
    if "messages" in body:
        ids = served.chat_ids(body)
    elif request.parse_special or not isinstance(text, str):
        ids = served.encode(text, served.count_limit, adds_bos)
    elif tokenizer.clearly_exceeds(text, served.count_limit):
        raise Overflow(None, served.context)
    else:
        ids = tokenizer.encode("", adds_bos=adds_bos) + tokenizer.encode_plain(text)
    tokens = [{"id": token, "piece": _piece(served, token)} for token in ids] if request.with_pieces else ids
    return {"tokens": tokens, "count": len(ids), "max_model_len": served.context}


def detokenize(served: ServedModel, body: Body) -> Body:
    ids = map(served.checked_id, _Detokenize.model_validate(body).tokens)
    text = b"".join(_spelled(served, token) for token in ids).decode(errors="replace")
    return {"content": text, "prompt": text}


def apply_template(served: ServedModel, body: Body) -> Body:
    return {"prompt": served.rendered(body).text}


def tokenizer_info(served: ServedModel) -> Body:
    vocabulary, prompter = served.tokenizer.vocabulary, served.builder.prompter
    bos, eos = (None if token is None else vocabulary.texts[token] for token in (vocabulary.bos, vocabulary.eos))
    return {"bos_token": bos, "eos_token": eos, "chat_template": prompter.plain.source if prompter else ""}


def _spelled(served: ServedModel, token: int) -> bytes:
    """A control token is spelled out here, so that tokenizing the text gives it back."""
    texts = served.tokenizer.vocabulary.texts
    return served.tokenizer.piece(token) or (texts[token].encode() if token < len(texts) else b"")


def _piece(served: ServedModel, token: int) -> str | list[int]:
    piece = _spelled(served, token)
    try:
        return piece.decode()
    except UnicodeDecodeError:  # it is part of a character
        return list(piece)

"""Renders a model's chat template in a sandbox, so that only the template can add control tokens."""

import json
import re
import secrets
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gguf_loader.errors import BadInput
from gguf_loader.tokenizer import Tokenizer

Message = dict[str, str]


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. It changes nothing in a prompt."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _environment() -> jinja2.Environment:
    """Jinja as transformers sets it up, since that is what templates are written for."""
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment


def encode_chat(template: str, messages: list[Message], tokenizer: Tokenizer) -> list[int]:
    """Return the ids of the conversation, up to where the assistant's reply begins."""
    vocabulary, nonce = tokenizer.vocabulary, secrets.token_hex(16)

    # The text of a special token in a message passes through the template in disguise, and is encoded as plain text.
    def disguise(match: re.Match[str]) -> str:
        return match[0] if match[0].isspace() else f"{nonce}x{vocabulary.specials[match[0]]}x"

    def restore(text: str) -> str:
        return re.sub(rf"{nonce}x(\d+)x", lambda match: vocabulary.texts[int(match[1])], text)

    disguised = [
        {**message, "content": tokenizer.special_pattern.sub(disguise, message["content"])} for message in messages
    ]
    bos, eos = ("" if token is None else vocabulary.texts[token] for token in (vocabulary.bos, vocabulary.eos))
    try:
        compiled = _environment().from_string(template)
        text = compiled.render(messages=disguised, add_generation_prompt=True, bos_token=bos, eos_token=eos)
    except Exception as error:  # a template is a program from the file, and can fail in any way
        raise BadInput(
            f"The model's chat template failed: {error}\nWrite out the whole prompt yourself, and pass -no-cnv."
        ) from error
    return tokenizer.encode(text, restore)

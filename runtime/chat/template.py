"""Renders a model's chat template in a sandbox, so that only the template can add control tokens."""

import json
import re
import secrets
import sys
from collections.abc import Callable
from typing import Any

from gguf_loader.errors import BadInput
from gguf_loader.tokenizer import Tokenizer
from runtime.chat.messages import Message
from runtime.chat.sandbox import SandboxError, sandbox
from runtime.errors import TooLong

_OWN_CHARACTERS = 1 << 20  # that a template may add to what it is given


def render(template: str, variables: dict[str, Any]) -> str:
    try:
        text: str = sandbox.call("render", template, variables, _OWN_CHARACTERS + 4 * len(json.dumps(variables)))
    except SandboxError as error:
        advice = "Give another with --chat-template-file, or pass -no-cnv."
        raise BadInput(f"The chat template failed: {error}\n{advice}") from error
    return text


def encode_within(
    tokenizer: Tokenizer, text: str, context: int, restore: Callable[[str], str] = str, adds_bos: bool = True
) -> list[int]:
    """Encoding takes a second and 150 MB for each MB of text, so a prompt that is far too long is refused first."""
    if tokenizer.clearly_exceeds(text, context, restore):
        raise TooLong(
            f"The prompt has more tokens than a context of {context:,} holds. Raise -c or shorten the prompt."
        )
    return tokenizer.encode(text, restore, adds_bos)


class RenderedChat:
    """A special token's text in a message, a tool or a variable passes through the template in disguise.

    It is then encoded as plain text.
    """

    def __init__(
        self,
        template: str,
        messages: list[Message],
        tokenizer: Tokenizer,
        variables: dict[str, Any] | None = None,
        tools: list[Message] | None = None,
    ) -> None:
        """It ends where the assistant's reply begins."""
        self._tokenizer = tokenizer
        self._nonce = secrets.token_hex(16)
        vocabulary = tokenizer.vocabulary
        bos, eos = ("" if token is None else vocabulary.texts[token] for token in (vocabulary.bos, vocabulary.eos))
        given = {"messages": self._disguised(messages), "add_generation_prompt": True}
        given |= {"bos_token": bos, "eos_token": eos}
        if tools:
            given["tools"] = self._disguised(tools)
        self._text = render(template, {"tools": None, "documents": None} | self._disguised(variables or {}) | given)

    @property
    def text(self) -> str:
        return self._restored(self._text)

    def add(self, markup: str, text: str = "") -> None:
        self._text += markup + self._disguised(text)

    def ids(self, context: int = sys.maxsize) -> list[int]:
        return encode_within(self._tokenizer, self._text, context, self._restored)

    def _disguised(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._disguised(key): self._disguised(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._disguised, value))
        return self._tokenizer.special_pattern.sub(self._disguise, value) if isinstance(value, str) else value

    def _disguise(self, match: re.Match[str]) -> str:
        return match[0] if match[0].isspace() else f"{self._nonce}x{self._tokenizer.vocabulary.specials[match[0]]}x"

    def _restored(self, text: str) -> str:
        return re.sub(rf"{self._nonce}x(\d+)x", lambda match: self._tokenizer.vocabulary.texts[int(match[1])], text)

"""Renders a model's chat template in a sandbox, so that only the template can add control tokens."""

import json
import re
import secrets
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any

from gguf import TokenType

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.chat.messages import Message
from longdraft.runtime.chat.sandbox import SECONDS, SandboxError, SandboxTimeout, sandbox
from longdraft.runtime.errors import TooLong

_OWN_CHARACTERS = 1 << 20  # that a template may add to what it is given
_MESSAGE_PAIRS_PER_SECOND = 100_000  # Gemma 4's template gets through seven times as many on a slow machine.
_MOST_SECONDS = 600
_HTML_TAGS = {
    *("table", "caption", "thead", "tbody", "tfoot", "tr", "th", "td", "h1", "h2", "h3", "h4", "h5", "h6"),
    *("blockquote", "strong", "em", "b", "i", "u", "s", "sub", "sup", "code", "a", "html", "body", "img", "span"),
    *("bbox", "ul", "li", "div", "iframe", "footer"),
}


def _seconds_for(variables: dict[str, Any]) -> int:
    """Some templates, such as Gemma 4's, search the whole history for each message."""
    return min(SECONDS + len(variables.get("messages", ())) ** 2 // _MESSAGE_PAIRS_PER_SECOND, _MOST_SECONDS)


def render(template: str, variables: dict[str, Any], date: str | None = None) -> str:
    most_characters = _OWN_CHARACTERS + 4 * len(json.dumps(variables))
    try:
        text: str = sandbox.call("render", template, variables, most_characters, date, seconds=_seconds_for(variables))
    except SandboxTimeout as error:
        advice = "Shorten the conversation, or give another template with --chat-template-file."
        raise BadInput(f"The chat template failed: {error}\n{advice}") from error
    except SandboxError as error:
        advice = "Give another with --chat-template-file."
        raise BadInput(f"The chat template failed: {error}\n{advice}") from error
    return text


def date_for(template: str, now: datetime) -> str | None:
    """In ISO 8601, as much of the time as the template can print. Return None if it prints no date."""
    if "strftime_now" not in template:
        return None
    prints_the_time = re.search(r"%-?[HIMSTRXclkprs]", template)
    return now.isoformat(timespec="seconds") if prints_the_time else now.date().isoformat()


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
        date: str | None = None,
    ) -> None:
        """It ends where the assistant's reply begins."""
        self._tokenizer = tokenizer
        self._template = template
        self._nonce = secrets.token_hex(16)
        vocabulary = tokenizer.vocabulary
        bos, eos = ("" if token is None else vocabulary.texts[token] for token in (vocabulary.bos, vocabulary.eos))
        given = {"messages": self._disguised(messages), "add_generation_prompt": True}
        given |= {"bos_token": bos, "eos_token": eos}
        if tools is not None:
            given["tools"] = self._disguised(tools)
        defaults = {"tools": None, "documents": None}
        self._text = render(template, defaults | self._disguised(variables or {}) | given, date)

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
        text = match[0]
        if text.isspace() or self._is_html(text):
            return text
        return f"{self._nonce}x{self._tokenizer.vocabulary.specials[text]}x"

    def _is_html(self, text: str) -> bool:
        """Gemma has tokens for HTML's tags, and reads a page with them. In other models `<s>` frames a turn."""
        vocabulary = self._tokenizer.vocabulary
        token = vocabulary.specials[text]
        frames_a_turn = token == vocabulary.bos or token in vocabulary.ends or text in self._template
        is_control = frames_a_turn or vocabulary.types[token] != TokenType.USER_DEFINED
        return text.strip("</>") in _HTML_TAGS and not is_control

    def _restored(self, text: str) -> str:
        return re.sub(rf"{self._nonce}x(\d+)x", lambda match: self._tokenizer.vocabulary.texts[int(match[1])], text)

"""Renders a model's chat template in a sandbox, so that only the template can add control tokens."""

import contextlib
import json
import re
import secrets
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gguf_loader.errors import BadInput
from gguf_loader.tokenizer import Tokenizer
from runtime.chat.messages import Message
from runtime.errors import TooLong

_SECONDS = 2  # of processor time
_BYTES = 512 << 20
_OWN_CHARACTERS = 1 << 20  # that a template may add to what it is given


def _render(template: str, variables: dict[str, Any]) -> str:
    limits = {"seconds": _SECONDS, "bytes": _BYTES, "characters": _OWN_CHARACTERS + len(json.dumps(variables))}
    command = [sys.executable, "-P", "-X", "utf8", str(Path(__file__).with_name("sandbox.py"))]
    cause = f"it ran for more than {_SECONDS} seconds"
    with contextlib.suppress(subprocess.TimeoutExpired):
        job = json.dumps([template, variables, limits]).encode()
        done = subprocess.run(command, input=job, capture_output=True, timeout=15 * _SECONDS)
        if done.returncode == 0:
            return done.stdout.decode()
        cause = done.stderr.decode().strip() or cause
    raise BadInput(f"The chat template failed: {cause}\nGive another with --chat-template-file, or pass -no-cnv.")


def encode_within(tokenizer: Tokenizer, text: str, context: int, restore: Callable[[str], str] = str) -> list[int]:
    """Encoding takes a second and 150 MB for each MB of text, so a prompt that is far too long is refused first."""
    if tokenizer.clearly_exceeds(text, context, restore):
        raise TooLong(
            f"The prompt has more tokens than a context of {context:,} holds. Raise -c or shorten the prompt."
        )
    return tokenizer.encode(text, restore)


def encode_chat(
    template: str,
    messages: list[Message],
    tokenizer: Tokenizer,
    variables: dict[str, Any] | None = None,
    tools: list[Message] | None = None,
    context: int = sys.maxsize,
) -> list[int]:
    """Return the ids of the conversation, up to where the assistant's reply begins."""
    vocabulary, nonce = tokenizer.vocabulary, secrets.token_hex(16)

    # The text of a special token in a message passes through the template in disguise, and is encoded as plain text.
    def disguise(match: re.Match[str]) -> str:
        return match[0] if match[0].isspace() else f"{nonce}x{vocabulary.specials[match[0]]}x"

    def restore(text: str) -> str:
        return re.sub(rf"{nonce}x(\d+)x", lambda match: vocabulary.texts[int(match[1])], text)

    def disguised(value: Any) -> Any:
        if isinstance(value, dict):
            return {disguised(key): disguised(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(disguised, value))
        return tokenizer.special_pattern.sub(disguise, value) if isinstance(value, str) else value

    bos, eos = ("" if token is None else vocabulary.texts[token] for token in (vocabulary.bos, vocabulary.eos))
    given = {"messages": disguised(messages), "add_generation_prompt": True, "bos_token": bos, "eos_token": eos}
    given |= {"tools": disguised(tools)} if tools else {}
    text = _render(template, {"tools": None, "documents": None} | (variables or {}) | given)
    return encode_within(tokenizer, text, context, restore)

"""Keeps a reply within a JSON Schema, by masking each verified row's logits."""

import json
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray

from gguf_loader.errors import BadInput
from gguf_loader.tokenizer import Tokenizer
from runtime.backends.sampling_rule import mask_words
from runtime.backends.sizes import MAX_SPAN_ROWS
from runtime.chat.markup import THOUGHT
from runtime.errors import LastingFailure

# Without a limit on white space, a model that would rather not go on can write it for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"[ \t]|\n[ \t]{0,40}"}


class _Vocabulary:
    """A tokenizer as llguidance reads one. Tokens that are matched whole, or print nothing, are not text to it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end: int) -> None:
        self._tokenizer, self.eos_token_id, whole = tokenizer, end, set(tokenizer.vocabulary.specials.values())
        self.tokens = [tokenizer.piece(token) for token in range(size)]
        self.special_token_ids = [i for i, x in enumerate(self.tokens) if not x or i in whole]
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token

    def __call__(self, text: str | bytes) -> list[int]:
        return self._tokenizer.encode_plain(text if isinstance(text, str) else text.decode())


class Constraint:
    """Thoughts are free, and the schema holds from where they end. It follows from the generated tokens alone."""

    def __init__(self, schema: dict[str, Any], tokenizer: Tokenizer, vocabulary: int, thinking: bool | None) -> None:
        """`thinking` tells whether the prompt ends inside a thought, or is None if the reply may open one."""
        ends = sorted(tokenizer.vocabulary.ends)
        if not ends:
            raise BadInput("--json-schema needs a model with an end token, and this file names none.")
        start, (opening, closing) = "answer", map(tokenizer.vocabulary.specials.get, THOUGHT)
        if thinking is not False and opening is not None and closing is not None:
            rest = f"/(?s:.*)/ <[{closing}]> /\\n{{0,2}}/"
            start = f"{rest} answer" if thinking else f"(<[{opening}]> {rest})? answer"
        described = {"x-guidance": _JSON_OPTIONS} | schema
        grammar = f'%llguidance {{"no_forcing": true}}\nstart: {start}\nanswer: %json {json.dumps(described)}'
        wrapped = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, vocabulary, ends[0]))
        self._matcher = llguidance.LLMatcher(llguidance.LLTokenizer(wrapped, eos_token=ends), grammar, log_level=0)
        self._ends, self._masks = set(ends), np.zeros((MAX_SPAN_ROWS, mask_words(vocabulary)), np.int32)
        self._fill(0)
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise BadInput(f"The JSON schema cannot be used: {cause:.300}")

    def accept(self, token: int) -> None:
        if token not in self._ends:
            self._matcher.consume_token(token)

    def masks(self, draft: list[int]) -> NDArray[np.int32]:
        """For the next token, and for the one after each guess. They stop at a guess that cannot be right."""
        self._fill(0)
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise LastingFailure(f"The JSON schema could not be followed: {cause:.300}")
        rows, ahead = 1, self._matcher.deep_copy() if draft else self._matcher
        for token in draft:
            if token in self._ends or not self._masks[rows - 1, token // 32] >> token % 32 & 1:
                break
            ahead.consume_token(token)
            self._fill(rows, ahead)
            if ahead.is_error():
                break
            rows += 1
        return self._masks[:rows]

    def _fill(self, row: int, matcher: llguidance.LLMatcher | None = None) -> None:
        mask = self._masks[row]
        mask[:] = np.frombuffer((matcher or self._matcher).compute_bitmask(), np.int32)[: len(mask)]

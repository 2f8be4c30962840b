"""Keeps a reply within a grammar, by masking each verified row's logits."""

import llguidance
import numpy as np
from numpy.typing import NDArray

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.backends.sampling_rule import mask_words
from longdraft.runtime.backends.sizes import MAX_SPAN_ROWS
from longdraft.runtime.errors import LastingFailure


class _Vocabulary:
    """A tokenizer as llguidance reads one. End tokens, and tokens that print nothing, are not text to it."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        ends = tokenizer.vocabulary.ends
        self._tokenizer = tokenizer
        self.eos_token_id = min(ends)
        self.tokens = [tokenizer.piece(token) for token in range(size)]
        self.special_token_ids = [token for token, piece in enumerate(self.tokens) if not piece or token in ends]
        for token in self.special_token_ids:
            self.tokens[token] = b"<[%d]>" % token

    def __call__(self, text: str | bytes) -> list[int]:
        return self._tokenizer.encode_plain(text if isinstance(text, str) else text.decode())


def grammar_tokenizer(tokenizer: Tokenizer, vocabulary: int) -> llguidance.LLTokenizer:
    """It takes a third of a second, so one serves all of a model's requests."""
    wrapped = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, vocabulary))
    return llguidance.LLTokenizer(wrapped, eos_token=sorted(tokenizer.vocabulary.ends))


class Constraint:
    """It follows from the generated tokens alone."""

    def __init__(self, grammar: str, tokenizer: llguidance.LLTokenizer) -> None:
        self._matcher = llguidance.LLMatcher(tokenizer, grammar, log_level=0)
        self._ends = set(tokenizer.eos_tokens)
        self._masks = np.zeros((MAX_SPAN_ROWS, mask_words(tokenizer.vocab_size)), np.int32)
        self._fill(0)
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise BadInput(f"The schema or grammar cannot be used: {cause:.300}")

    def accept(self, token: int) -> None:
        if token not in self._ends:
            self._matcher.consume_token(token)

    def allows(self, tokens: list[int]) -> bool:
        return self._matcher.deep_copy().consume_tokens(tokens)

    def forced_tokens(self) -> list[int]:
        """The usual tokens of the text that must come next. It asks a copy, so that drafting can change no mask."""
        return self._matcher.deep_copy().compute_ff_tokens()

    def masks(self, draft: list[int]) -> NDArray[np.int32]:
        """For the next token, and for the one after each guess. They stop at a guess that cannot be right."""
        self._fill(0)
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            raise LastingFailure(f"The schema or grammar could not be followed: {cause:.300}")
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

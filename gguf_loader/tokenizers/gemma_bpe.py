"""Gemma 4's BPE. It merges characters, writes a space as U+2581, and spells an unknown character in byte tokens."""

import re
from functools import cached_property

import tokenizers
from gguf import TokenType
from tokenizers import models

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.byte_bpe import encoded, ids_and_merges
from longdraft.gguf_loader.tokenizers.vocabulary import Vocabulary

_WORDS = re.compile(r"[^\n]+|\n+")
_BYTE_OF = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}


class GemmaBpe:
    add_bos = True

    def __init__(self, file: ModelFile, vocabulary: Vocabulary) -> None:
        self._file, self._vocabulary = file, vocabulary

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        """Slow to build, and a process that only prints tokens has no need of it."""
        ids, merges = ids_and_merges(self._file, self._vocabulary)
        return tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))

    def encode(self, text: str) -> list[int]:
        ids, words = [], _WORDS.findall(text.replace(" ", "\u2581"))
        for word, merged in zip(words, encoded(self._tokenizer, words), strict=True):
            # A run of newlines that is in the vocabulary skips the merges.
            if word[0] == "\n" and (token := self._tokenizer.token_to_id(word)) is not None:
                ids.append(token)
            else:
                ids += merged
        return ids

    def piece(self, token: int) -> bytes:
        text = self._vocabulary.texts[token]
        if self._vocabulary.types[token] == TokenType.BYTE:
            return _BYTE_OF.get(text, b"")
        return text.replace("\u2581", " ").encode()

"""Byte-level BPE, built with `tokenizers` from a file's metadata."""

from dataclasses import dataclass
from functools import cached_property

import tokenizers
from tokenizers import models, pre_tokenizers

from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from gguf_loader.vocabulary import Vocabulary


@dataclass(frozen=True)
class SplitRule:
    """How text is cut into words before merging. Each pattern isolates its matches in turn."""

    patterns: tuple[str, ...]
    whole_words: bool = False  # a word found in the vocabulary skips the merges
    add_bos: bool = False


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
DIGIT = r"\p{N}"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(numbers: str, marks: str = "") -> str:
    letters = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?" + (rf"[\p{{L}}{marks}]+" if marks else r"\p{L}+")
    return letters + "|" + numbers + r"| ?[^\s\p{L}" + marks + r"\p{N}]+[\r\n]*" + _SPACES


_LLAMA3 = SplitRule((_words(DIGIT + "{1,3}"),), whole_words=True, add_bos=True)
_DEEPSEEK = SplitRule(
    (
        DIGIT + "{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
    )
)

# Keyed by `tokenizer.ggml.pre`.
SPLIT_RULES = {
    "gpt-2": SplitRule((GPT2_WORDS,)),
    "smollm": SplitRule((DIGIT, GPT2_WORDS)),
    "qwen2": SplitRule((_words(DIGIT),)),
    "qwen35": SplitRule((_words(DIGIT, r"\p{M}"),)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "deepseek-v3": _DEEPSEEK,
    "joyai-llm": _DEEPSEEK,
}


def split_rule(file: ModelFile) -> SplitRule:
    name = file.value("tokenizer.ggml.pre", str)
    if name not in SPLIT_RULES:
        raise BadInput(f"{file.path} uses the pre-tokenizer {name!r:.60}. Supported: {', '.join(SPLIT_RULES)}.")
    return SPLIT_RULES[name]


def _byte_alphabet() -> dict[str, bytes]:
    """Visible Latin-1 bytes stand for themselves in a token's text. The others take the code points from 256 up."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(b): bytes([b]) for b in visible} | {chr(256 + i): bytes([b]) for i, b in enumerate(hidden)}


_BYTE_OF = _byte_alphabet()


class ByteBpe:
    def __init__(self, file: ModelFile, vocabulary: Vocabulary) -> None:
        self._file, self._vocabulary, self._rule = file, vocabulary, split_rule(file)
        self.add_bos, self._texts = self._rule.add_bos, vocabulary.texts

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        """Slow to build, and a process that only prints tokens has no need of it."""
        file, vocabulary, rule = self._file, self._vocabulary, self._rule
        ids = {text: i for i, text in enumerate(vocabulary.texts) if text not in vocabulary.specials}
        pairs = (merge.partition(" ")[::2] for merge in file.array("tokenizer.ggml.merges", str, []))
        # A merge that leads to a special token is dropped, so that plain text can never produce one.
        merges = [pair for pair in pairs if pair[0] + pair[1] in ids and pair[0] in ids and pair[1] in ids]
        tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rule.whole_words))
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        return tokenizer

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def piece(self, token: int) -> bytes:
        return b"".join(_BYTE_OF.get(char) or char.encode() for char in self._texts[token])

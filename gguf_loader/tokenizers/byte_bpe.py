"""Byte-level BPE, built with `tokenizers` from a file's metadata."""

import os
from dataclasses import dataclass
from functools import cached_property

import tokenizers
from tokenizers import models, pre_tokenizers

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.vocabulary import Vocabulary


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


def _cased_words(numbers: str, ending: str = "") -> str:
    """A capital starts a new word. As in llama.cpp, only ASCII letters have a case: the others count as both."""
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    letters = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return letters + "|" + numbers + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES


_QWEN2 = SplitRule((_words(DIGIT),))
_GPT4 = SplitRule((_words(DIGIT + "{1,3}"),))
_LLAMA3 = SplitRule(_GPT4.patterns, whole_words=True, add_bos=True)
_TEKKEN = SplitRule((_cased_words(DIGIT),), whole_words=True, add_bos=True)
_CONTRACTION = "(?:'(?:[sStTmMdD]|[rRvV][eE]|[lL][lL]))?"
_GPT4O = SplitRule((_cased_words(DIGIT + "{1,3}", _CONTRACTION),))
_DEEPSEEK = SplitRule(
    (
        DIGIT + "{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
    )
)


def _kimi_words() -> str:
    """As in Moonshot's tokenizer. llama.cpp's differs: it starts no new word at a capital, and ends one at a mark."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    upper, lower = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    letters = f"{lead}{upper}*{lower}+{_CONTRACTION}|{lead}{upper}+{lower}*{_CONTRACTION}"
    return r"\p{Han}+|" + letters + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES


# The first DeepSeek models list ranges of code points. llama.cpp never matches white space with such a range.
_DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
_DEEPSEEK_PUNCTUATION = "[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
# Their letters are those that have a case, less small Armenian and Georgian, mathematical styles and some rare blocks.
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^"
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\uab6f"
    "\U00010570-\U000105bf\U00010d40-\U00010d8f\U00016e40-\U0001dfff]]+"
)

# Keyed by `tokenizer.ggml.pre`. Of names that split alike, the converter writes the first.
SPLIT_RULES = {
    "gpt-2": SplitRule((GPT2_WORDS,)),
    "smollm": SplitRule((DIGIT, GPT2_WORDS)),
    "refact": SplitRule((DIGIT, GPT2_WORDS)),
    "gigachat": SplitRule((GPT2_WORDS,)),
    "qwen2": _QWEN2,
    "solar-open": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": SplitRule((_words(DIGIT, r"\p{M}"),)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "falcon3": _LLAMA3,
    "lfm2": _LLAMA3,
    "glm4": SplitRule(_GPT4.patterns, whole_words=True),
    "dbrx": _GPT4,
    "smaug-bpe": _GPT4,
    "tekken": _TEKKEN,
    "pixtral": _TEKKEN,
    "gpt-4o": _GPT4O,
    "llama4": _GPT4O,
    "minimax-m2": _GPT4O,
    "kimi-k2": SplitRule((_kimi_words(),), whole_words=True),
    "minicpm5": SplitRule((DIGIT + "{1,3}", _words(DIGIT + "+")), whole_words=True),
    "seed-coder": SplitRule((_QWEN2.patterns[0].replace(r"]+[\r\n]*|", "]+|"),)),
    "deepseek-v3": _DEEPSEEK,
    "joyai-llm": _DEEPSEEK,
    "deepseek-coder": SplitRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _DEEPSEEK_CJK, DIGIT)),
    "deepseek-llm": SplitRule(
        (r"[\r\n]", r"\s?" + _DEEPSEEK_LETTERS, r"\s?" + _DEEPSEEK_PUNCTUATION, r"\s+\z", _DEEPSEEK_CJK, DIGIT + "+")
    ),
    "default": SplitRule((r"[\p{P}$+<=>^~|]+", GPT2_WORDS, DIGIT + "+", "[0-9]{3}")),
}


def split_rule(file: ModelFile) -> SplitRule:
    name = file.value("tokenizer.ggml.pre", str, "") or "default"
    if name not in SPLIT_RULES:
        raise BadInput(f"{file.path} uses the pre-tokenizer {name!r:.60}. Supported: {', '.join(SPLIT_RULES)}.")
    return SPLIT_RULES[name]


def _byte_alphabet() -> dict[str, bytes]:
    """Visible Latin-1 bytes stand for themselves in a token's text. The others take the code points from 256 up."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(b): bytes([b]) for b in visible} | {chr(256 + i): bytes([b]) for i, b in enumerate(hidden)}


_BYTE_OF = _byte_alphabet()


def ids_and_merges(file: ModelFile, vocabulary: Vocabulary) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Special tokens and the merges that lead to them are left out, so that plain text can never produce one."""
    ids = {text: i for i, text in enumerate(vocabulary.texts) if text not in vocabulary.specials}
    merges = dict.fromkeys(file.array("tokenizer.ggml.merges", str, []))  # a repeated merge keeps its first rank
    pairs = (merge.partition(" ")[::2] for merge in merges)
    return ids, [pair for pair in pairs if pair[0] + pair[1] in ids and pair[0] in ids and pair[1] in ids]


def encoded(tokenizer: tokenizers.Tokenizer, texts: list[str]) -> list[list[int]]:
    """Unlike `encode`, this call lets other threads run meanwhile, and keeps no offsets."""
    # The library's own threads would compete with the kernels', and make it print a warning at each later fork.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]


class ByteBpe:
    def __init__(self, file: ModelFile, vocabulary: Vocabulary) -> None:
        self._file, self._vocabulary, self._rule = file, vocabulary, split_rule(file)
        self.add_bos, self._texts = self._rule.add_bos, vocabulary.texts

    @cached_property
    def _tokenizer(self) -> tokenizers.Tokenizer:
        """Slow to build, and a process that only prints tokens has no need of it."""
        rule = self._rule
        ids, merges = ids_and_merges(self._file, self._vocabulary)
        tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rule.whole_words))
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rule.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        return tokenizer

    def encode(self, text: str) -> list[int]:
        return encoded(self._tokenizer, [text])[0]

    def piece(self, token: int) -> bytes:
        return b"".join(_BYTE_OF.get(char) or char.encode() for char in self._texts[token])

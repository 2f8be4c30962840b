"""Text to token ids and back, for any supported vocabulary."""

import re
import string
from collections.abc import Callable

from gguf import TokenType

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.reply_formats import printed_tags
from longdraft.gguf_loader.tokenizers.byte_bpe import ByteBpe, split_rule
from longdraft.gguf_loader.tokenizers.gemma_bpe import GemmaBpe
from longdraft.gguf_loader.tokenizers.sentence_piece import SentencePiece
from longdraft.gguf_loader.tokenizers.vocabulary import Vocabulary
from longdraft.gguf_loader.unknown_keys import note_unknown_keys, unsupported_key

_FAMILIES: dict[str, type[ByteBpe | GemmaBpe | SentencePiece]] = {
    "gpt2": ByteBpe,
    "gemma4": GemmaBpe,
    "llama": SentencePiece,
}
_PREFIX = "tokenizer.ggml."
_KNOWN_KEYS = re.compile(
    r"model|pre|tokens|token_type|scores|merges|suppress_tokens|\w+_token_ids?|add_(bos|eos)_token|add_space_prefix"
    r"|metaspace\.prepend_scheme"
    # These are harmless: llama.cpp applies them only in other kinds of tokenizer, or only when it prints tokens.
    r"|token_type_count|add_(sep|mask|padding|unknown)_token|remove_extra_whitespaces|precompiled_charsmap|clean_spaces"
    r"|normalizer\.(nfc|lowercase|strip_accents)|added_tokens"
)
_CHANGES_IDS = re.compile(r"normaliz|add_|prefix|pre_?token|split|regex|merge|space|case|byte")
_SILENT_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED)
_KEEP_SPACE_AFTER = "<unk>", "<s>", "<|endoftext|>"  # in Phi-3
_SLICE = 1 << 16  # characters
_TOKENS_PER_CUT = 256  # more than cutting a text in two can add


def check_tokenizer(file: ModelFile) -> str:
    """Name the file's tokenizer, without the time that building it takes."""
    family = file.value("tokenizer.ggml.model", str)
    if family not in _FAMILIES:
        raise BadInput(f"{file.path} uses the tokenizer {family!r:.60}. Supported: {', '.join(_FAMILIES)}.")
    if family == "gpt2":
        split_rule(file)
    _check_options(file, family)
    _check_other_keys(file)
    return family


def _check_options(file: ModelFile, family: str) -> None:
    """Refuse the keys that change llama.cpp's ids and that longdraft does not implement."""
    key = "tokenizer.ggml.add_eos_token"
    if file.value(key, bool, False):
        raise BadInput(
            f"{file.path} asks for an end token after every prompt, which longdraft does not add. "
            f"To run it without one, pass --override-kv {key}=bool:false."
        )
    key = "tokenizer.ggml.metaspace.prepend_scheme"
    scheme = file.value(key, str, "never")
    if scheme != "never" and family != "llama":  # SentencePiece follows add_space_prefix instead
        raise BadInput(
            f"{file.path} asks for a space before the prompt (scheme {scheme!r:.60}), which longdraft does not add. "
            f"To run it without one, pass --override-kv {key}=str:never."
        )


def _check_other_keys(file: ModelFile) -> None:
    unknown = []
    for key, value in file.metadata.items():
        if key.startswith(_PREFIX) and not _KNOWN_KEYS.fullmatch(name := key.removeprefix(_PREFIX)) and value:
            if _CHANGES_IDS.search(name):
                raise unsupported_key(file, key)
            unknown.append(key)
    note_unknown_keys(file, unknown)


def _is_phi3(file: ModelFile) -> bool:
    """Phi-3's special tokens take up the white space after them. No key says so, and llama.cpp goes by the name."""
    name = file.value("general.name", str, "").lower()
    return file.metadata.get("general.architecture") == "phi3" or "phi-3" in name or "phi3" in name


class Tokenizer:
    def __init__(self, file: ModelFile) -> None:
        family = check_tokenizer(file)
        self.vocabulary = Vocabulary.read(file)
        self._plain = _FAMILIES[family](file, self.vocabulary)
        self._add_bos = file.value("tokenizer.ggml.add_bos_token", bool, self._plain.add_bos)
        if family == "gemma4":
            self._add_bos = True  # The model needs it, so llama.cpp overrules a file that says otherwise.
        self._printed_tags = {self.vocabulary.specials[tag] for tag in printed_tags(self.vocabulary.specials)}
        self._strips_after_specials = family == "llama" and _is_phi3(file)
        self.longest_token = max(map(len, self.vocabulary.texts), default=0)  # in characters
        longest_first = sorted(self.vocabulary.specials, key=len, reverse=True)
        self.special_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def encode(self, text: str, restore: Callable[[str], str] = str, adds_bos: bool = True) -> list[int]:
        """Encode a whole prompt, parsing special tokens. `restore` rewrites each stretch of plain text between them."""
        ids, strips = [], False
        for index, part in enumerate(self.special_pattern.split(text)):
            if index % 2:
                ids.append(self.vocabulary.specials[part])
                strips = self._strips_after_specials and part not in _KEEP_SPACE_AFTER
            else:
                ids += self._plain.encode(restore(part).lstrip(string.whitespace) if strips else restore(part))
        bos = self.vocabulary.bos
        return [bos, *ids] if adds_bos and self._add_bos and bos is not None and ids[:1] != [bos] else ids

    def clearly_exceeds(self, text: str, limit: int, restore: Callable[[str], str] = str) -> bool:
        """Whether the text has far more than `limit` tokens. Only as much of it is encoded as it takes to tell."""
        if len(text) <= max(4 * limit, _SLICE):  # it is quick to encode whole
            return False
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self.encode(text[start : start + _SLICE], restore)) - _TOKENS_PER_CUT
            if count > limit:
                return True
        return False

    def encode_plain(self, text: str) -> list[int]:
        return self._plain.encode(text)

    def encode_continuation(self, text: str) -> list[int]:
        """Plain text that goes on from earlier text, so without the space that SentencePiece puts at a start."""
        ids = self._plain.encode(text)
        if b"".join(map(self.piece, ids)) != b" " + text.encode():
            return ids
        newline, both = self._plain.encode("\n"), self._plain.encode(f"\n{text}")
        return both[len(newline) :] if both[: len(newline)] == newline else ids

    def piece(self, token: int) -> bytes:
        """The bytes that a token prints as. They may be part of a character, and a control token has none."""
        if token in self._printed_tags:
            return self.vocabulary.texts[token].encode()
        if token >= len(self.vocabulary.texts) or self.vocabulary.types[token] in _SILENT_TYPES:
            return b""
        if self.vocabulary.types[token] == TokenType.USER_DEFINED:
            text = self.vocabulary.texts[token]
            # Only SentencePiece writes a space as U+2581 in such a token. DeepSeek's tags hold the character itself.
            return (text.replace("\u2581", " ") if isinstance(self._plain, SentencePiece) else text).encode()
        return self._plain.piece(token)

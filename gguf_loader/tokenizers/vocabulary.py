"""The token list of a model file, and the roles of its tokens."""

from dataclasses import dataclass

from gguf import TokenType

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.tokenizers.token_roles import TokenRoles

MAX_TOKENS = 1 << 20
MAX_SPECIAL_CHARACTERS = 400_000
MAX_ENDS = 16  # as many as the sampler can ban

_SPECIAL_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)


@dataclass(frozen=True)
class Vocabulary:
    texts: list[str]
    types: list[int]
    specials: dict[str, int]  # tokens that are matched whole, before any splitting
    bos: int | None
    eos: int | None
    ends: frozenset[int]
    suppressed: frozenset[int]  # tokens that must never be sampled

    @classmethod
    def read(cls, file: ModelFile) -> "Vocabulary":
        texts = file.array("tokenizer.ggml.tokens", str)
        types = file.array("tokenizer.ggml.token_type", int, [int(TokenType.NORMAL)] * len(texts))
        if len(types) != len(texts):
            raise BadInput(f"{file.path} has {len(texts)} tokens but {len(types)} token types. Convert it again.")

        roles = TokenRoles.read(file, texts, types)
        types = list(types)  # The file's own list stays as it is.
        for token in roles.markup:
            if types[token] not in _SPECIAL_TYPES:
                types[token] = TokenType.CONTROL
        specials = {text: i for i, text in enumerate(texts) if text and types[i] in _SPECIAL_TYPES}
        if len(texts) > MAX_TOKENS or sum(map(len, specials)) > MAX_SPECIAL_CHARACTERS:
            raise BadInput(
                f"{file.path} has too large a vocabulary. The limits are {MAX_TOKENS:,} tokens, "
                f"and {MAX_SPECIAL_CHARACTERS:,} characters in all special ones."
            )
        if len(roles.ends) > MAX_ENDS:
            raise BadInput(f"{file.path} has {len(roles.ends)} tokens that end a reply. The limit is {MAX_ENDS}.")
        listed = file.array("tokenizer.ggml.suppress_tokens", int, [])
        suppressed = frozenset(token for token in listed if 0 <= token < len(texts))
        return cls(texts, types, specials, roles.bos, roles.eos, roles.ends, suppressed)

    def first_difference(self, other: "Vocabulary") -> str | None:
        """Describe the first id that means something else in `other`. Padding entries don't count."""
        for token in range(max(len(self.texts), len(other.texts))):
            mine, theirs = self._meaning(token), other._meaning(token)
            if mine != theirs:
                first, second = ("absent" if text is None else repr(text) for text in (mine, theirs))
                return f"token {token} is {first} in the first and {second} in the second"
        return None

    def _meaning(self, token: int) -> str | None:
        return self.texts[token] if token < len(self.texts) and self.types[token] != TokenType.UNUSED else None


def check_same_vocabulary(target: ModelFile, draft: ModelFile) -> None:
    keys = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
    if all(target.metadata.get(key) == draft.metadata.get(key) for key in keys):
        return
    if difference := Vocabulary.read(target).first_difference(Vocabulary.read(draft)):
        raise BadInput(
            f"{target.path} and its drafter {draft.path} have different vocabularies: {difference}. "
            "Pass a drafter of the same family, or use --spec-type ngram-simple."
        )

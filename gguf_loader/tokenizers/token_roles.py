"""Which tokens start a text and end a reply. As in llama.cpp, a token is known by a metadata key or by its text."""

from dataclasses import dataclass

from gguf import TokenType

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.ollama import MORE_END_TOKENS

_BAR = "\uff5c"  # DeepSeek's tokens have full-width bars.

# These end a reply even in files whose metadata names another end token.
_END_TEXTS = (
    *("<|im_end|>", "<|endoftext|>", "<|end|>", "</s>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end_of_text|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),  # gpt-oss and Solar
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),  # Gemma
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~[", "<end_of_utterance>", "<|ifm|im_end|>"),
    f"<{_BAR}end▁of▁sentence{_BAR}>",
)

# The texts that a fill-in-the-middle role is known by when the file has no key for it.
_FIM_TEXTS = {
    "fim_pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<PRE>", "▁<PRE>", "<|code_prefix|>", "<|prefix|>"),
    "fim_suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<SUF>", "▁<SUF>", "<|code_suffix|>", "<|suffix|>"),
    "fim_mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<MID>", "▁<MID>", "<|code_middle|>", "<|middle|>"),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_END_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_HARMONY_TEXTS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_KNOWN_TEXTS = frozenset(_END_TEXTS).union(_HARMONY_TEXTS, *_FIM_TEXTS.values())


@dataclass(frozen=True)
class TokenRoles:
    bos: int | None
    eos: int | None
    ends: frozenset[int]
    markup: frozenset[int]  # tokens that are special by their text, whatever type the file gives them

    @classmethod
    def read(cls, file: ModelFile, texts: list[str], types: list[int]) -> "TokenRoles":
        known = {text: token for token, text in enumerate(texts) if text in _KNOWN_TEXTS}
        # `</s>` is also an HTML tag. It is ordinary text in Qwen2's vocabulary and in Gemma 4's.
        if "</s>" in known and (types[known["</s>"]] == TokenType.NORMAL or "<|tool_response>" in known):
            del known["</s>"]
        ends = {known[text] for text in _END_TEXTS if text in known}
        markup = ends | {known[text] for text in _HARMONY_TEXTS if text in known}

        roles = _named_roles(file, len(texts))
        for role, candidates in _FIM_TEXTS.items():
            found = [known[text] for text in candidates if text in known]
            if found and role not in roles:
                roles[role] = found[0]
                markup.add(found[0])
        ends |= {roles[role] for role in _END_ROLES if role in roles}
        ends |= {token for token in file.array(MORE_END_TOKENS, int, []) if 0 <= token < len(texts)}

        # In gpt-oss and Solar, `<|end|>` closes one of the several messages in a reply.
        if (
            "<|end|>" in known
            and known.keys() & {"<|call|>", "<|calls|>"}
            and known.keys() & {"<|return|>", "<|flush|>"}
        ):
            ends.remove(known["<|end|>"])
        return cls(roles.get("bos"), roles.get("eos"), frozenset(ends), frozenset(markup))


def _named_roles(file: ModelFile, size: int) -> dict[str, int]:
    """The roles that the metadata gives a token for. An id outside the vocabulary counts as absent."""
    defaults = {"bos": 1, "eos": 2} if file.value("tokenizer.ggml.model", str, "") == "llama" else {}
    roles = {}
    for role in ("bos", "eos", "eot", "eom", *_FIM_TEXTS):
        token = file.value(f"tokenizer.ggml.{role}_token_id", int, defaults.get(role, -1))
        if 0 <= token < size:
            roles[role] = token
    return roles

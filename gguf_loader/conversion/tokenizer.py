"""Writes a checkpoint's tokenizer and chat template as GGUF metadata."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from gguf import GGUFWriter, TokenType
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from sentencepiece import sentencepiece_model_pb2

from longdraft.gguf_loader.conversion.family import Config, Family
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.tokenizers.byte_bpe import DIGIT, GPT2_WORDS, SPLIT_RULES
from longdraft.gguf_loader.tokenizers.token_roles import MORE_END_TOKENS

Entries = dict[int, tuple[str, int, float]]  # id: text, type and score

_UNKNOWN_RULE = "This checkpoint's tokenizer splits text by an unknown rule. Name a repository with GGUF files."
_END_ROLES = "eos", "eot", "eom"
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# Gemma 4's replies hold these tags, so they must be printed.
_GEMMA4_TAGS = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
)


def _cased_words(numbers: str, ending: str = "") -> str:
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    letters = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return letters + "|" + numbers + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


# The patterns of checkpoints that llama.cpp, and so SPLIT_RULES, spells in another way.
_RESPELLED: dict[tuple[str, ...], list[str]] = {
    (_cased_words(DIGIT),): ["tekken"],
    (_cased_words(DIGIT + "{1,3}", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"),): ["gpt-4o", "llama4"],
    (
        DIGIT + "{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
        r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ): ["deepseek-v3"],
}


def has_tokenizer(folder: Path) -> bool:
    return (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists()


def write_tokenizer(writer: GGUFWriter, folder: Path, family: Family, config: Config) -> None:
    settings = _optional_json(folder / "tokenizer_config.json")
    described = _optional_json(folder / "tokenizer.json")
    has_pieces = (folder / "tokenizer.model").exists()
    if _is_gemma_bpe(described) and (family.architecture == "gemma4" or not has_pieces):
        entries, add_bos = _gemma_bpe(writer, described["model"]), True
    elif has_pieces:
        entries = _sentence_piece(writer, folder / "tokenizer.model")
        add_bos = settings.get("add_bos_token", True)
    else:
        add_bos = _adds_bos(folder / "tokenizer.json") or bool(settings.get("add_bos_token"))
        entries = _byte_bpe(writer, described, family)
    added = {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in described.get("added_tokens", [])}
    for i, token in added.items():
        if i not in entries or entries[i][1] != TokenType.UNKNOWN:
            is_tag = family.architecture == "gemma4" and token["content"] in _GEMMA4_TAGS
            entries[i] = (
                token["content"],
                TokenType.CONTROL if token.get("special") and not is_tag else TokenType.USER_DEFINED,
                0.0,
            )

    padded = (entries.get(i, (f"[PAD{i}]", TokenType.UNUSED, 0.0)) for i in range(config["vocab_size"]))
    texts, types, scores = zip(*padded, strict=True)
    writer.add_token_list(texts)
    writer.add_token_types([int(kind) for kind in types])
    writer.add_token_scores(scores)
    writer.add_add_bos_token(add_bos)
    if settings.get("add_eos_token"):
        writer.add_add_eos_token(True)
    generation = _optional_json(folder / "generation_config.json")
    _write_roles(writer, texts, settings, config | generation, family)
    if family.architecture == "gemma4" and generation.get("suppress_tokens"):
        writer.add_array("tokenizer.ggml.suppress_tokens", generation["suppress_tokens"])
    template = folder / "chat_template.jinja"
    source = template.read_text("utf-8") if template.exists() else settings.get("chat_template")
    if source := source or _optional_json(folder / "chat_template.json").get("chat_template"):
        writer.add_chat_template(source)


def _optional_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write_roles(
    writer: GGUFWriter, texts: tuple[str, ...], settings: dict[str, Any], config: Config, family: Family
) -> None:
    def ids(role: str) -> list[int]:
        """The token that the tokenizer names for a role, then those that the model names."""
        token, listed = settings.get(f"{role}_token"), config.get(f"{role}_token_id")
        text = token["content"] if isinstance(token, dict) else token
        found = [texts.index(text) if text in texts else None, *(listed if isinstance(listed, list) else [listed])]
        return [i for i in dict.fromkeys(found) if i is not None and i >= 0]

    ends = dict.fromkeys([*ids("eos"), *(texts.index(text) for text in family.turn_ends if text in texts)])
    if starts := ids("bos"):
        writer.add_bos_token_id(starts[0])
    for role, token in zip(_END_ROLES, ends, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)
    if more := list(ends)[len(_END_ROLES) :]:
        writer.add_array(MORE_END_TOKENS, more)


def _sentence_piece(writer: GGUFWriter, path: Path) -> Entries:
    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    except DecodeError as error:
        raise ValueError(f"{path.name}: {error}") from error
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(model.normalizer_spec.add_dummy_prefix)
    writer.add_unk_token_id(model.trainer_spec.unk_id)
    return {i: (piece.piece, piece.type, piece.score) for i, piece in enumerate(model.pieces)}


def _adds_bos(path: Path) -> bool:
    """Whether the tokenizer starts a text with a token of its own."""
    try:
        return tokenizers.Tokenizer.from_file(str(path)).encode("a").special_tokens_mask[:1] == [1]
    except Exception as error:  # the library raises no narrower type
        raise ValueError(f"{path.name}: {error}") from error


def _write_merges(writer: GGUFWriter, model: dict[str, Any]) -> None:
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]])


def _is_gemma_bpe(described: dict[str, Any]) -> bool:
    """It replaces spaces first, so its split at spaces does nothing."""
    match described:
        case {
            "model": {"type": "BPE", "byte_fallback": True},
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"},
            "pre_tokenizer": None | {"type": "Split", "pattern": {"String": " "}},
        }:
            return True
    return False


def _gemma_bpe(writer: GGUFWriter, model: dict[str, Any]) -> Entries:
    writer.add_tokenizer_model("gemma4")
    writer.add_add_space_prefix(False)
    _write_merges(writer, model)
    return {
        i: (text, TokenType.BYTE if _BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL, 0.0)
        for text, i in model["vocab"].items()
    }


def _byte_bpe(writer: GGUFWriter, described: dict[str, Any], family: Family) -> Entries:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_split_rule_name(described, family.split_rule))
    _write_merges(writer, described["model"])
    return {i: (text, TokenType.NORMAL, 0.0) for text, i in described["model"]["vocab"].items()}


def _split_rule_name(described: dict[str, Any], preferred: str) -> str:
    normalizer = described.get("normalizer") or {"normalizers": []}
    # Qwen's tokenizers compose accents. llama.cpp leaves that out too.
    keeps_text = all(step["type"] == "NFC" for step in normalizer.get("normalizers", [normalizer]))
    if described["model"]["type"] != "BPE" or not keeps_text:
        raise BadInput(_UNKNOWN_RULE)
    patterns, whole_words = _patterns(described), described["model"].get("ignore_merges", False)
    alike = [name for name, rule in SPLIT_RULES.items() if rule.patterns == patterns]
    escaped = tuple(pattern.replace("\r\n", r"\r\n") for pattern in patterns)
    respelled = [name for name in _RESPELLED.get(escaped, []) if name in SPLIT_RULES]
    if preferred in alike + respelled:
        return preferred
    if names := respelled + [name for name in alike if SPLIT_RULES[name].whole_words == whole_words]:
        return names[0]
    raise BadInput(_UNKNOWN_RULE)


def _patterns(described: dict[str, Any]) -> tuple[str, ...]:
    pre = described["pre_tokenizer"] or {"type": None}
    steps = pre.get("pretokenizers", [pre])
    patterns = []
    for step in steps:
        match step:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT)
            case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
                patterns.append(pattern)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [GPT2_WORDS] if step.get("use_regex", True) else []
            case _:
                raise BadInput(_UNKNOWN_RULE)
    if not steps or steps[-1]["type"] != "ByteLevel":
        raise BadInput(_UNKNOWN_RULE)
    return tuple(patterns)

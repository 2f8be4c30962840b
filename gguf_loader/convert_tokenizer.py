"""Writes a checkpoint's tokenizer and chat template as GGUF metadata."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from gguf import GGUFWriter, TokenType
from sentencepiece import sentencepiece_model_pb2

from gguf_loader.byte_bpe import DIGIT, GPT2_WORDS, SPLIT_RULES, SplitRule
from gguf_loader.errors import BadInput

Entries = dict[int, tuple[str, int, float]]  # id: text, type and score


def write_tokenizer(writer: GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    settings = _optional_json(folder / "tokenizer_config.json")
    if (folder / "tokenizer.model").exists():
        entries = _sentence_piece(writer, folder / "tokenizer.model")
        add_bos = settings.get("add_bos_token", True)
    else:
        entries, add_bos = _byte_bpe(writer, folder / "tokenizer.json")
    added = {int(i): token for i, token in settings.get("added_tokens_decoder", {}).items()}
    added |= {token["id"]: token for token in _optional_json(folder / "tokenizer.json").get("added_tokens", [])}
    for i, token in added.items():
        if i not in entries or entries[i][1] != TokenType.UNKNOWN:
            entries[i] = token["content"], TokenType.CONTROL if token.get("special") else TokenType.USER_DEFINED, 0.0

    padded = (entries.get(i, (f"[PAD{i}]", TokenType.UNUSED, 0.0)) for i in range(config["vocab_size"]))
    texts, types, scores = zip(*padded, strict=True)
    writer.add_token_list(texts)
    writer.add_token_types([int(kind) for kind in types])
    writer.add_token_scores(scores)
    writer.add_add_bos_token(add_bos)
    _write_roles(writer, texts, settings, config | _optional_json(folder / "generation_config.json"))
    template = folder / "chat_template.jinja"
    if source := template.read_text("utf-8") if template.exists() else settings.get("chat_template"):
        writer.add_chat_template(source)


def _optional_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _write_roles(writer: GGUFWriter, texts: tuple[str, ...], settings: dict[str, Any], config: dict[str, Any]) -> None:
    def ids(role: str) -> list[int]:
        """The token that the tokenizer names for a role, then those that the model names."""
        token, listed = settings.get(f"{role}_token"), config.get(f"{role}_token_id")
        text = token["content"] if isinstance(token, dict) else token
        found = [texts.index(text) if text in texts else None, *(listed if isinstance(listed, list) else [listed])]
        return [i for i in dict.fromkeys(found) if i is not None and i >= 0]

    for role, token in [*zip(["bos"], ids("bos"), strict=False), *zip(["eos", "eot", "eom"], ids("eos"), strict=False)]:
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", token)


def _sentence_piece(writer: GGUFWriter, path: Path) -> Entries:
    model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(model.normalizer_spec.add_dummy_prefix)
    writer.add_unk_token_id(model.trainer_spec.unk_id)
    return {i: (piece.piece, piece.type, piece.score) for i, piece in enumerate(model.pieces)}


def _byte_bpe(writer: GGUFWriter, path: Path) -> tuple[Entries, bool]:
    """Return the entries, and whether the tokenizer starts a text with a token of its own."""
    described = json.loads(path.read_bytes())
    model = described["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_split_rule_name(described))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]])
    entries: Entries = {i: (text, TokenType.NORMAL, 0.0) for text, i in model["vocab"].items()}
    return entries, bool(tokenizers.Tokenizer.from_file(str(path)).encode("").ids)


def _split_rule_name(described: dict[str, Any]) -> str:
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
                patterns.append("an unknown step")
    found = SplitRule(tuple(patterns), described["model"].get("ignore_merges", False))
    for name, rule in SPLIT_RULES.items():
        if steps[-1]["type"] == "ByteLevel" and (rule.patterns, rule.whole_words) == (
            found.patterns,
            found.whole_words,
        ):
            return name
    raise BadInput("This checkpoint's tokenizer splits text by an unknown rule. Name a repository with GGUF files.")

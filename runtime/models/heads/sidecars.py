"""Recognises drafters that a file holds or is, by the names of its tensors."""

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile

MTP, DFLASH, DSPARK, EAGLE3 = "draft-mtp", "draft-dflash", "draft-dspark", "draft-eagle3"
DFLASH2, LILICORR = "draft-dflash2", "draft-lilicorr"
# These are DFlash with a head of their own, which one of its tensors shows.
DFLASH_VARIANTS = {
    DSPARK: "markov_w1.weight",
    DFLASH2: "selector_hidden.weight",
    LILICORR: "lilicorr.slot_embedding.weight",
}

ASSISTANT = "gemma4-assistant"

_OTHER_LAYOUT = "a drafter in another engine's layout"
_FOREIGN_ARCHITECTURES = {
    **dict.fromkeys(
        ("dflash-draft", "qwen35-dflash-draft", "deepseek4-dspark", "deepseek4_mtp_support"), _OTHER_LAYOUT
    ),
}
# These share DFlash's architecture name, and show by a part of a tensor's name or of a key.
_FOREIGN_MARKS = {
    "joint_proj": "a drafter with a recurrent Markov head",
    "hyper_connection.single_pass": "a DeepSeek-V4.1 drafter",
    "attention.kv_lora_rank": "a drafter with latent attention",
}


def has_mtp_head(file: ModelFile) -> bool:
    """Some files claim one in their metadata and lack its tensors."""
    return any(name.endswith(".nextn.eh_proj.weight") for name in file.tensors)


def sidecar_kind(file: ModelFile) -> str | None:
    """The `--spec-type` of a file that is only a drafter for another model."""
    if file.architecture == ASSISTANT:  # llama.cpp counts it as an MTP head
        return MTP
    if file.architecture == "eagle3":
        return EAGLE3
    if file.architecture == "dflash":
        return next((kind for kind, tensor in DFLASH_VARIANTS.items() if tensor in file.tensors), DFLASH)
    if has_mtp_head(file) and not any(name.startswith("blk.0.") for name in file.tensors):
        return MTP
    return None


def refuse_foreign_drafter(file: ModelFile) -> None:
    kind = _FOREIGN_ARCHITECTURES.get(file.architecture)
    if file.architecture == "dflash":
        names = " ".join([*file.tensors, *file.metadata])
        kind = next((kind for mark, kind in _FOREIGN_MARKS.items() if mark in names), None)
    if kind:
        raise BadInput(
            f"{file.path} is {kind} ({file.architecture}), which is not supported. "
            "Use a sidecar of a kind that --spec-type lists, from llama.cpp's converter, or --spec-type ngram-simple."
        )

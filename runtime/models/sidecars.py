"""Recognises drafters that a file holds or is, by the names of its tensors."""

from gguf_loader.model_file import ModelFile

MTP, DFLASH, DSPARK = "draft-mtp", "draft-dflash", "draft-dspark"


def has_mtp_head(file: ModelFile) -> bool:
    """Some files claim one in their metadata and lack its tensors."""
    return any(name.endswith(".nextn.eh_proj.weight") for name in file.tensors)


def sidecar_kind(file: ModelFile) -> str | None:
    """The `--spec-type` of a file that is only a drafter for another model."""
    if file.architecture == "dflash":
        return DSPARK if "markov_w1.weight" in file.tensors else DFLASH
    if has_mtp_head(file) and not any(name.startswith("blk.0.") for name in file.tensors):
        return MTP
    return None

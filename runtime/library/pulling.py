"""Gets the files that a run with a repository's name would get, in their newest revision."""

from collections.abc import Callable

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.hub.hub import fetch_model, find_sidecar
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.library.catalog import Catalog
from longdraft.runtime.models.heads.sidecars import has_mtp_head


def pull(spec: str, exact_file: str | None, token: str | None, note: Callable[[str], None]) -> str:
    """Return the model's name in the list."""
    path = fetch_model(spec, exact_file, token, note=note, updates=True)
    if not has_mtp_head(ModelFile.open(path)):
        try:
            find_sidecar(spec, token, offline=False, may_list=True, updates=True)
        except BadInput as error:
            note(f"the model has no sidecar for now: {error}")
    entry = Catalog().at(path)
    return entry.name if entry and entry.facts.role != "other" else str(path)

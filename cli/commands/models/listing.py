"""Prints the list of models, as tables or as JSON."""

import json
from pathlib import Path
from typing import Any

from longdraft.cli.terminal.messages import say, write
from longdraft.cli.terminal.tables import size_text, table
from longdraft.gguf_loader.hub.scan import HUB
from longdraft.runtime.library.catalog import Catalog, Entry
from longdraft.runtime.library.disk_use import disk_use
from longdraft.runtime.wording import defused


def print_list(as_json: bool, models_dirs: list[Path]) -> None:
    listed = _listed(Catalog(models_dirs))
    disk: list[dict[str, Any]] = [{"what": use.what, "path": str(use.path), "bytes": use.nbytes} for use in disk_use()]
    if as_json:
        write(json.dumps(listed | {"disk": disk}) + "\n")
        return
    if any(listed.values()):
        write(defused(_as_text(listed)) + "\n")
    else:
        say("No models were found. `longdraft models pull user/model` downloads one from the Hugging Face hub.")
    if rows := [{"on disk": use["what"], "size": size_text(use["bytes"]), "folder": use["path"]} for use in disk]:
        say(f"\n{table(rows)}\n`longdraft models prune` frees what can be made again.")


def _listed(catalog: Catalog) -> dict[str, list[dict[str, Any]]]:
    models = []
    for entry in catalog.models():
        sidecars = [sidecar.name for sidecar in catalog.in_repo(entry.files.repo, "sidecar")]
        models.append(_fields(entry) | {"mtp_head": entry.facts.has_mtp_head, "sidecars": sidecars})
    return {
        "models": models,
        "sidecars": [_fields(entry) | {"kind": entry.facts.sidecar_kind} for entry in catalog.sidecars()],
        "unfinished": [{"name": each.name, "bytes": each.nbytes} for each in catalog.leftovers()],
    }


def _fields(entry: Entry) -> dict[str, Any]:
    return {
        "name": entry.name,
        "path": str(entry.path.absolute()),
        "bytes": entry.files.nbytes,
        "shards": len(entry.files.paths),
        "type": entry.facts.weight_type,
        "architecture": entry.facts.architecture,
        "location": entry.files.location,
        "removable": entry.is_ours,
        "problem": entry.facts.problem,
    }


def _as_text(listed: dict[str, list[dict[str, Any]]]) -> str:
    kinds = {sidecar["name"]: sidecar["kind"].removeprefix("draft-") for sidecar in listed["sidecars"]}
    models = []
    for model in listed["models"]:
        drafters = ["mtp (built in)"] if model["mtp_head"] else []
        drafters += sorted({kinds[name] for name in model["sidecars"]})
        models.append(_row("model", model, {"sidecars": ", ".join(drafters) or "-"}))
    sidecars = [_row("sidecar", sidecar, {"kind": kinds[sidecar["name"]]}) for sidecar in listed["sidecars"]]
    unfinished = [{"download": each["name"], "size": size_text(each["bytes"])} for each in listed["unfinished"]]
    return "\n\n".join(table(rows) for rows in (models, sidecars, unfinished) if rows)


def _row(heading: str, fields: dict[str, Any], own_cells: dict[str, str]) -> dict[str, str]:
    row = {heading: fields["name"], "size": size_text(fields["bytes"]), "type": fields["type"] or "-", **own_cells}
    row["location"] = fields["location"]
    if fields["location"] == HUB and fields["removable"]:
        row["location"] += " (longdraft)"
    if fields["problem"]:
        row["problem"] = fields["problem"]
    return row

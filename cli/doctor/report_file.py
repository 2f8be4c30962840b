"""The file of `doctor --report`, which a user can send to the developers. It says nothing about the user."""

import getpass
import json
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from cli.doctor.findings import Findings
from gguf_loader.errors import BadInput
from runtime.runs.files import parsed, replacing

FORMAT, VERSION = "longdraft doctor report", 1
_LARGEST_REPORT = 1 << 20  # bytes
_FOLDERS = re.compile(r"(?:~|(?<![\w.])|\.\.?)/(?:[^\s/]+/)+")  # of a path, up to its file's name


def check_destination(path: Path) -> None:
    """Call this before the checks, which take minutes. Only an earlier report is replaced."""
    if not path.parent.is_dir():
        raise BadInput(f"--report {path} must be in a folder that exists.")
    if path.exists() and not _is_report(path):
        raise BadInput(f"--report {path} exists already, and is not a report. Give another name.")


def _is_report(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > _LARGEST_REPORT:
        return False
    match parsed(path.read_bytes() or json.dumps({"format": FORMAT}).encode()):  # an empty file loses nothing
        case {"format": str(name)}:
            return name == FORMAT
    return False


def anonymous(message: str) -> str:
    """An error's text, without folders, the user's name and the machine's name."""
    if len(home := str(Path.home())) > 1:
        message = message.replace(home, "~")
    message = _FOLDERS.sub(".../", message)
    names = {socket.gethostname(), Path.home().name}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    for name in sorted(filter(None, names), key=len, reverse=True):
        message = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "...", message, flags=re.I)
    return message


def _with_anonymous_fault(row: dict[str, Any]) -> dict[str, Any]:
    return row | {"fault": anonymous(row["fault"])} if row.get("fault") else row


def write_report(path: Path, findings: Findings, benchmark: dict[str, Any]) -> None:
    """Of a run it takes only numbers and errors. The command line and any excerpt of the text stay out."""
    found = findings.fields()
    report = {"format": FORMAT, "version": VERSION}
    report |= {name: found[name] for name in ("clean", "at_fault", "versions", "devices", "numbers")}
    report |= {name: list(map(anonymous, found[name])) for name in ("faults", "warnings")}
    report["kernels"] = list(map(_with_anonymous_fault, findings.kernels))
    report["benchmark"] = benchmark | {"devices": list(map(_with_anonymous_fault, benchmark["devices"]))}
    report["architecture"] = findings.model["architecture"] if findings.model else None
    report["trials"] = [trial | {"errors": list(map(anonymous, trial["errors"]))} for trial in found["trials"]]
    with replacing(path) as file:
        file.write(json.dumps(report, indent=1).encode() + b"\n")

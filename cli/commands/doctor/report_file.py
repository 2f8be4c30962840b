"""The file of `doctor --report`, which a user can send to the developers. It says nothing about the user."""

import getpass
import json
import os
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.doctor import benchmark
from longdraft.runtime.doctor.findings import Findings
from longdraft.runtime.storage.files import parsed, replacing

FORMAT, VERSION = "longdraft doctor report", 1
_LARGEST_REPORT = 1 << 20  # bytes
# From the start of a path to the last slash in its line, and on to the end of that word. Folders may hold spaces.
_PATHS = re.compile(r"(?<![\w.])(?:~|\.{0,2})/(?=\S)(?:.*/)?\S*")
_GRAMMAR_DETAILS = re.compile(r"(?s)(?<=grammar could not be followed): .*")  # they may quote the schema or the reply


def check_destination(path: Path) -> None:
    """Call this before the checks, which take minutes. Only an earlier report is replaced."""
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise BadInput(f"--report {path} must be in a folder that exists and can be written.")
    if path.exists() and not _is_report(path):
        raise BadInput(f"--report {path} exists already, and is not a report. Give another name.")


def _is_report(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > _LARGEST_REPORT:
        return False
    if not (contents := path.read_bytes()):  # replacing an empty file loses nothing
        return True
    match parsed(contents):
        case {"format": str(name)}:
            return name == FORMAT
    return False


def anonymous(message: str, given: Iterable[object] = ()) -> str:
    """An error's text without paths, the user's name, the machine's name, and the files among the `given` values."""
    names = {socket.gethostname(), Path.home().name}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names.add(getpass.getuser())
    for value in map(str, given):
        if re.search(r"/|\.[a-z]", value):
            names |= {value, os.path.basename(value)}
    for name in sorted(filter(None, names), key=len, reverse=True):
        message = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "...", message, flags=re.I)
    return _PATHS.sub("...", _GRAMMAR_DETAILS.sub(".", message))


def write_report(path: Path, findings: Findings, timings: list[dict[str, Any]], given: list[object]) -> None:
    """The report gets a run's numbers and errors, but not its command line or any of its text.

    `given` has the values of the user's flags.
    """

    def cleaned(messages: list[str]) -> list[str]:
        return [anonymous(message, given) for message in messages]

    def with_clean_fault(row: dict[str, Any]) -> dict[str, Any]:
        return row | {"fault": anonymous(row["fault"], given)} if row.get("fault") else row

    found = findings.fields()
    report = {"format": FORMAT, "version": VERSION}
    report |= {name: found[name] for name in ("clean", "at_fault", "versions", "devices", "numbers")}
    report |= {name: cleaned(found[name]) for name in ("faults", "warnings")}
    report["kernels"] = list(map(with_clean_fault, findings.kernels))
    report["benchmark"] = {"model": benchmark.DESCRIPTION, "devices": list(map(with_clean_fault, timings))}
    report["architecture"] = findings.model["architecture"] if findings.model else None
    report["trials"] = [trial | {"errors": cleaned(trial["errors"])} for trial in found["trials"]]
    with replacing(path) as file:
        file.write(json.dumps(report, indent=1).encode() + b"\n")

"""Keeps the results of a card's checks on disk, so that each check runs once."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from longdraft.gguf_loader.cache import private_folder
from longdraft.runtime.backends import cuda
from longdraft.runtime.planning.devices import Device
from longdraft.runtime.storage.arithmetic import release
from longdraft.runtime.storage.files import parsed, replacing

Faults = dict[str, str | None]  # by the check's name. None means that it passed.


def _kernel_sources() -> str:
    """A checkout can change its kernels, or their tuned settings, and keep its release."""
    folder = Path(cuda.__file__).parent
    contents = [path.read_bytes() for path in sorted([*folder.glob("*.py"), *folder.glob("*.json")])]
    return hashlib.sha256(b"".join(contents)).hexdigest()


class Verdicts:
    """The check results for one kind of card, driver, Triton and release. A damaged file counts as empty."""

    def __init__(self, card: Device) -> None:
        self._subject = {
            "card": f"{card.description}, {card.kind}",
            "driver": card.driver,
            "triton": card.triton,
            "release": release(),
            "kernels": _kernel_sources(),
        }
        name = hashlib.sha256(json.dumps(self._subject).encode()).hexdigest()[:16]
        self._path = private_folder("cards") / f"{name}.json"

    def read(self) -> Faults:
        with suppress(OSError):
            match parsed(self._path.read_bytes()):
                case {"checks": dict(faults)} if all(isinstance(x, str | None) for x in faults.values()):
                    return faults
        return {}

    def add(self, check: str, fault: str | None) -> None:
        """A failure stays, even if another card of the kind passes. A verdict that cannot be written is dropped."""
        known = self.read()
        record = self._subject | {"checks": known | {check: known.get(check) or fault}}
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as file:
                file.write(json.dumps(record, indent=1).encode())

    def failures(self) -> dict[str, str]:
        return {check: fault for check, fault in self.read().items() if fault}

    def forget(self) -> None:
        with suppress(OSError):
            self._path.unlink()

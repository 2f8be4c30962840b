"""A map that lies in a temporary file, so that a batch's memory does not grow with its number of items."""

import json
import sqlite3
from collections.abc import Iterator
from typing import Any


class DiskMap:
    """The keys are text, and the values are JSON values other than null."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")  # SQLite makes a file without a name, and caches about 2 MB of it
        self._database.execute("CREATE TABLE map (key TEXT PRIMARY KEY, value TEXT)")
        self._is_empty = True

    def __bool__(self) -> bool:
        return not self._is_empty

    def __setitem__(self, key: str, value: Any) -> None:
        self._database.execute("INSERT OR REPLACE INTO map VALUES (?, ?)", (key, json.dumps(value)))
        self._is_empty = False

    def get(self, key: str) -> Any:
        """Return None for a key that is not there."""
        if self._is_empty:
            return None
        row = self._database.execute("SELECT value FROM map WHERE key = ?", (key,)).fetchone()
        return json.loads(row[0]) if row else None

    def values(self) -> Iterator[Any]:
        """In the order in which they were set."""
        return (json.loads(value) for (value,) in self._database.execute("SELECT value FROM map ORDER BY rowid"))

    def close(self) -> None:
        self._database.close()

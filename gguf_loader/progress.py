"""Progress bars for slow steps."""

import sys

from tqdm import tqdm

_DELAY = 0.3  # seconds


def progress_bar(label: str, total: int | None, unit: str, delay: float | None = None) -> tqdm:
    """A bar on stderr, if that is a terminal. It appears once the work has proved slow, and leaves no trace."""
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        file=sys.stderr,
        disable=None,
        leave=False,
        delay=_DELAY if delay is None else delay,
    )

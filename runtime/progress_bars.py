"""Progress bars. They go to stderr, only if that is a terminal, and they leave no trace."""

import sys
from typing import Any

from tqdm import tqdm

from longdraft.gguf_loader.progress import Progress
from longdraft.runtime.wording import defused

_DELAY = 0.3  # seconds
_NARROW = 70  # columns. A narrower terminal gets the figures without the bar itself.
_LAYOUT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"
_NARROW_LAYOUT = "{desc}: {percentage:.0f}%, {remaining} left{postfix}"


class _Bar(tqdm):
    """It follows the terminal's width."""

    @property
    def format_dict(self) -> Any:
        fields = dict(super().format_dict)
        if self.total and not fields["bar_format"]:
            fields["bar_format"] = _NARROW_LAYOUT if (fields["ncols"] or _NARROW) < _NARROW else _LAYOUT
        return fields


def progress_bar(label: str, total: int | None, unit: str, delay: float | None = None, **options: Any) -> tqdm:
    """By default, it appears once the work has proved slow."""
    return _Bar(
        desc=defused(label),
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        file=sys.stderr,
        disable=None,
        leave=False,
        dynamic_ncols=True,
        delay=_DELAY if delay is None else delay,
        **options,
    )


_open_bars: dict[str, tqdm] = {}  # by label


def draw(event: Progress) -> None:
    if event.is_over:
        if event.label in _open_bars:
            _open_bars.pop(event.label).close()
        return
    if event.label not in _open_bars:
        _open_bars[event.label] = progress_bar(event.label, event.total, event.unit)
    bar = _open_bars[event.label]
    bar.update(event.done - bar.n)

"""What a scheduler does differently when requests can arrive at any time."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Serving:
    """A step of prompt chunks alone is then kept short too, so that a new request does not wait for long."""

    idle_pages: int  # that may keep the prefixes of earlier requests

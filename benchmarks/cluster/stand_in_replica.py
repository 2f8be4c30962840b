"""`longdraft`, with Ray replicas that answer at once and load no model. `ray_driver.py` runs it."""

import os
from dataclasses import asdict
from typing import Any

from longdraft.cli.main import main
from longdraft.runtime.batch.items import Item
from longdraft.runtime.batch.ray.connection import PRIVATE_INSTANCE
from longdraft.runtime.batch.ray.replica import Answered, Exchanged, Loaded, Replica
from longdraft.runtime.generation.events import Stats
from longdraft.runtime.storage.provenance import Provenance

_SLOTS = 16


def _reply(item: Item) -> dict[str, Any]:
    """As long as a short answer: 32 tokens of prompt, and 16 of reply."""
    text = f"The answer to question {item.id} is in the back of the book."
    texts = {"text": text, "raw_text": text, "reasoning": "", "tool_calls": [], "tool_call_errors": []}
    ids = {"tokens": list(range(1000, 1016)), "prompt_tokens": list(range(2000, 2032)), "seed": item.line}
    return texts | ids | {"stop_reason": "eos", "stats": asdict(Stats("cpu"))}


class StandIn(Replica):
    def load(self, *_: object) -> tuple[Loaded, list[str]]:
        return Loaded(Provenance("model", [], ["cpu"], 1, None), 4096, _SLOTS), []

    def exchange(self, items: list[tuple[Item, object]]) -> tuple[Exchanged, list[str]]:
        return Exchanged([Answered(item.number, [_reply(item)], None) for item, _ in items], []), []


if __name__ == "__main__":
    os.environ.update(PRIVATE_INSTANCE)  # the next line imports Ray
    from longdraft.runtime.batch.ray import driver

    driver.Replica = StandIn  # type: ignore[misc]
    main()

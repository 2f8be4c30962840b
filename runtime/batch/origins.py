"""What an item's result is made from. Results and run files record it, so that a later run can compare it."""

from dataclasses import asdict, replace
from typing import Any

from longdraft.runtime.batch.items import Item, digest
from longdraft.runtime.batch.results import VERSION
from longdraft.runtime.batch.samples import Defaults
from longdraft.runtime.config.cache_choice import cache_choice
from longdraft.runtime.llm_engine import Prepared


def _changed_fields(flags: Any) -> dict[str, Any]:
    return {name: value for name, value in asdict(flags).items() if value not in (getattr(type(flags), name), [])}


class Origins:
    def __init__(self, prepared: Prepared, defaults: Defaults) -> None:
        """`defaults` has the batch's seed and date."""
        self._prepared = prepared
        self._defaults = defaults
        # The seed and the date have fields of their own.
        groups = replace(defaults.prompt, date=None), defaults.stop, replace(defaults.sampling, seed=-1)
        self._changed_flags = [_changed_fields(group) for group in groups]
        self._cache = cache_choice(prepared.flags.memory)

    def of(self, item: Item) -> dict[str, Any]:
        defaults, cache = self._defaults, self._cache
        # These join the hash only when they are set, so results that were stored without them keep their hash.
        extras = (
            defaults.logprobs,
            item.openai and asdict(item.openai),
            item.fields.get("n"),
            item.fields.get("logprobs"),
            None if cache.exact_tail is None else {"exact tail": cache.exact_tail},
        )
        others = [each for each in extras if each is not None]
        origin = {
            "version": VERSION,
            "seed": defaults.sampling.seed,
            "model": self._prepared.identity,
            "prompt": item.asked(defaults.shared),
            "settings": digest([item.fields, self._changed_flags, cache.key_type, cache.value_type, *others]),
        }
        return origin | {"template_date": defaults.prompt.date} if defaults.prompt.date else origin

"""The one list of the user's choices that decide a reply's text. A saved run goes on only if they are the same.

The devices and the version of the arithmetic are not choices of this kind. `Provenance` compares those.
"""

from dataclasses import dataclass, replace
from typing import Literal

from longdraft.runtime.config.cache_choice import CacheChoice, recorded_cache
from longdraft.runtime.request import Request
from longdraft.runtime.storage.run_header import Header


@dataclass(frozen=True)
class Fingerprint:
    model: str  # its identity, which covers adapters and RoPE flags
    cache: CacheChoice
    settings: Request  # without its prompt and its limit
    template: str | None  # a batch's hash of the chat template and its variables. Not every run file has one.

    @classmethod
    def of(cls, header: Header) -> "Fingerprint":
        request = header.request
        settings = replace(request, prompt=[], max_tokens=None, template_date=None)
        settings = replace(settings, stops=(), answer_stops=request.stops + request.answer_stops)
        if settings.schema is not None:  # the grammar follows from the schema, and not every run file has it
            settings = replace(settings, grammar=None)
        return cls(header.model, recorded_cache(header.flags), settings, (header.batch or {}).get("template"))

    def difference(self, earlier: "Fingerprint") -> Literal["cache", "model", "settings"] | None:
        if self.cache != earlier.cache:
            return "cache"
        if self.model != earlier.model:
            return "model"
        if self.settings != earlier.settings or earlier.template not in (self.template, None):
            return "settings"
        return None

"""Turns an item of a batch into the jobs of its samples, and says what its result is made from."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.batch.items import Item, digest
from longdraft.runtime.batch.results import VERSION
from longdraft.runtime.chat.chat_input import ChatInput
from longdraft.runtime.chat.template import date_for
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.config.cache_choice import recorded_cache
from longdraft.runtime.generation.events import Token
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.options import GenerateOptions
from longdraft.runtime.request import Request
from longdraft.runtime.requests.collector import ReplyCollector
from longdraft.runtime.requests.fields import names_for_errors
from longdraft.runtime.requests.vote import Vote
from longdraft.runtime.runs.saving import continuing, flags_of
from longdraft.runtime.runs.sharing import shared_tokens
from longdraft.runtime.storage.run_file import RunFile
from longdraft.runtime.worker.job import Job

SETTINGS_VERSION = 2  # of the hash of an item's settings. It rises when the same settings would get another hash.
_EXTENDABLE = "max_tokens", "samples", "vote"  # the settings that may differ under --extend
_UNSET = vars(GenerateOptions())


@dataclass(frozen=True)
class Defaults:
    """What each item starts from."""

    shared: ChatInput  # the messages that go first, and the tools
    options: GenerateOptions
    template: str | None  # as `LLMEngine.builder` takes it


class Sample(NamedTuple):
    """One reply that is ready to be submitted."""

    job: Job
    collector: ReplyCollector
    run_file: RunFile | None = None
    vote: Vote | None = None  # among the samples of its item


class Samples:
    def __init__(self, engine: LLMEngine, defaults: Defaults) -> None:
        """`defaults` has the batch's seed and date."""
        self._engine = engine
        self._defaults = defaults
        self._builder = engine.builder(defaults.template)
        self._builder.sampling(defaults.options, names_for_errors())  # this refuses bad defaults before any item does
        self._template = self._builder.prompter.plain.source if self._builder.prompter else ""
        self._shared_settings = digest([self._template, recorded_cache(flags_of(engine))])

    def of(self, item: Item, related: Sequence[ReplyCollector] = ()) -> Iterator[Sample]:
        """Every sample after the first finds the prompt in the caches. `related` are the line's replies so far."""
        question, options = item.question(self._defaults.shared), item.options(self._defaults.options)
        first, parsing = self._builder.build(question, options, names_for_errors(item.fields))
        first = first.shifting_at(self._engine.context)
        for index in range(options.samples):
            request = first.sample(index)
            known = [each.tokens for each in item.earlier[index : index + 1] if each.prompt == request.prompt]
            known.append(shared_tokens(request, related, self._engine.tokenizer.piece))
            yield self.for_request(request, parsing, max(known, key=len))._replace(vote=Vote.of(options))

    def for_request(self, request: Request, parsing: ParseSettings, done: list[Token]) -> Sample:
        job = continuing(self._engine, request, parsing, done)
        request.check(self._engine.context, len(job.done))
        return Sample(replace(job, resumable=("interrupt",)), self._engine.collector(request, parsing))

    def origin(self, item: Item) -> dict[str, Any]:
        """Results and run files record this, so that a later run can compare it.

        It hashes the options, and is no `Fingerprint`: a rerun would have to tokenize every finished item to make one.
        """
        defaults, settings = self._defaults, item.fields
        with suppress(BadInput):  # Defaults are left out, so that a setting which a later release adds changes no hash.
            settings = {name: x for name, x in vars(item.options(defaults.options)).items() if x != _UNSET[name]}
        origin = {"version": VERSION, "seed": defaults.options.seed, "model": self._engine.identity}
        origin |= {"prompt": item.asked(defaults.shared), "settings": digest([settings, self._shared_settings])}
        fixed = {name: value for name, value in settings.items() if name not in _EXTENDABLE}
        shifted_context = self._engine.options.context if "context_shift" in settings else None
        origin |= {"settings_version": SETTINGS_VERSION, "samples": settings.get("samples", 1)}
        origin |= {"fixed_settings": digest([fixed, self._shared_settings, shifted_context])}
        date = defaults.options.date and date_for(self._builder.templates, defaults.options.date)
        return origin | {"template_date": date} if date else origin

    def template_hash(self, item: Item) -> str:
        """Of what the chat template is, and what it is given besides the messages."""
        options = item.options(self._defaults.options)
        return digest([self._template, options.template_variables, options.enable_thinking, options.reasoning_effort])

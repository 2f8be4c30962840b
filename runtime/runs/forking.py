"""Forks a saved run: the reply keeps its first tokens, and a new segment starts after them."""

import re
import secrets
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.progress import note
from longdraft.runtime.chat.template import encode_within
from longdraft.runtime.generation.events import Token
from longdraft.runtime.llm_engine import LLMEngine
from longdraft.runtime.options import SEEDS, GenerateOptions
from longdraft.runtime.request import ContextShift, Request, Segment, ThinkingBudget
from longdraft.runtime.requests.budgets import BUDGET_OPTIONS, budget_of, closing_budget
from longdraft.runtime.requests.fields import FIELDS, names_for_errors, with_fields
from longdraft.runtime.runs.saving import (
    check_run,
    collected,
    continuing,
    make_header,
    note_other_numbers,
    parsing_of,
    with_limit,
)
from longdraft.runtime.sampling import SAMPLING_SETTINGS, Sampling
from longdraft.runtime.storage.run_file import RunFile, state_path_of
from longdraft.runtime.storage.run_record import RunRecord
from longdraft.runtime.wording import counted
from longdraft.runtime.worker.job import Job, PromptCache

# The settings that a fork can change: the sampling and the stop rules.
_CHANGEABLE = {*SAMPLING_SETTINGS, *BUDGET_OPTIONS, "seed", "logit_bias", "dry_breakers", "ignore_eos"}
_CHANGEABLE |= {"max_tokens", "stops", "stop_on_loop", "context_shift", "keep"}


@dataclass(frozen=True)
class Changes:
    """What differs after the fork."""

    fields: dict[str, Any] = field(default_factory=dict)  # of a request
    insert: str = ""
    answer_now: bool = False


def check_index(record: RunRecord, at: int) -> None:
    if not 0 <= at <= len(record.tokens):
        damage = f" Note that {record.damage}." if record.damage else ""
        length = len(record.tokens)
        raise BadInput(
            f"The reply in {record.path} has {counted(length, 'token')}, so --at must be from 0 to {length}. "
            f"It is {at}.{damage}"
        )


class Fork:
    """A saved run's first tokens, and the settings from there on. Only `job` needs the engine's memory plan."""

    def __init__(self, engine: LLMEngine, record: RunRecord, at: int, changes: Changes) -> None:
        check_index(record, at)
        check_run(engine, record)
        for name in changes.fields:
            if FIELDS[name].setting not in _CHANGEABLE:
                raise BadInput(f"A fork keeps the run's {name}. It can change only the sampling and the stop rules.")
        self._engine, self._record, self._changes = engine, record, changes
        self._builder = engine.builder(template="")
        self._options = with_fields(GenerateOptions(), changes.fields)
        self._given = {FIELDS[name].setting for name in changes.fields}
        self._kept = record.tokens[:at]
        self.parsing = parsing_of(engine, record.header)
        self._original = with_limit(record, changes.fields.get("max_tokens"))
        if self._original.max_tokens is not None and self._original.max_tokens < at:
            raise BadInput(f"-n counts the whole reply, so it must be at least the {at:,} tokens that are kept.")
        self._inserted = self._encoded(changes.insert)
        self._unchanged = self._original.segment_at(at).continued_at(at)
        self.segment = self._changed(self._unchanged)  # Its context shift waits for the plan.

    @classmethod
    def at_end(cls, engine: LLMEngine, record: RunRecord, max_tokens: int | None, answer_now: bool) -> "Fork":
        """A resume is a fork after the last token, or at a limit that comes before that."""
        if max_tokens is not None and record.covers(max_tokens):
            if answer_now:
                raise BadInput(f"-n must be more than the run's {len(record.tokens):,} tokens, to hold an answer.")
            return cls(engine, record, max_tokens, Changes({"max_tokens": max_tokens}))
        fields = {} if max_tokens is None else {"max_tokens": max_tokens}
        return cls(engine, record, len(record.tokens), Changes(fields, answer_now=answer_now))

    @property
    def shortest_context(self) -> int:
        needed = self._original.context_needed(len(self._kept))
        return needed if self._original.segment_at(len(self._kept)).shift else needed + 1

    def job(self) -> Job:
        request = self._request()
        request.check(self._engine.context, len(self._kept))
        job = continuing(self._engine, request, self.parsing, self._kept)
        if self._inserted or self._changes.answer_now:
            self._check_steering(job)
        return job

    def job_beside_original(self) -> Job:
        """It reads the original's state file for the prefix that they share, and never writes that."""
        return replace(self.job(), prompt_cache=PromptCache(state_path_of(self._record.path), writes=False))

    def create_file(self, path: Path, request: Request) -> RunFile:
        """It holds the kept tokens, and so stands alone."""
        earlier, header = self._record.header, make_header(self._engine, request, self.parsing)
        note_other_numbers(earlier, header)
        foreign = len(self._kept) if header.provenance.difference(earlier.provenance) else earlier.foreign_tokens
        header = replace(header, foreign_tokens=min(foreign, len(self._kept)))
        return RunFile.create(path, header, self._engine.tokenizer.piece, self._kept)

    def _request(self) -> Request:
        """With no change, the original's later segments stay too. With one, their places would mean nothing."""
        request, at = self._original, len(self._kept)
        segment = replace(self.segment, shift=self._shift(self._unchanged.shift))
        if segment == self._unchanged:
            return request
        forced = len(segment.inserted)
        if self._changes.answer_now and segment.answer_now and self._may_be_thinking():
            forced += len(segment.answer_now.message) + 1  # and the closing tag
        if not forced or request.max_tokens is None or request.max_tokens > at + forced:
            return request.with_segment(segment)
        if "max_tokens" in self._given:
            note(f"-n counts the whole reply, so it leaves no room after the {counted(forced, 'inserted token')}")
            return request.with_segment(segment)
        note(f"the run's limit of {request.max_tokens:,} tokens leaves no room, so it is lifted; -n sets another")
        # A reply that may not end would otherwise fill the whole context.
        limit = 2 * (at + forced) if segment.sampling.banned else None
        return replace(request, max_tokens=limit).with_segment(segment)

    def _prefix_and_insertion(self) -> list[Token]:
        return [*self._kept, *(Token(index, token, "") for index, token in enumerate(self._inserted, len(self._kept)))]

    def _may_be_thinking(self) -> bool:
        """Whether a thought is open after the insertion. An empty reply may still open one."""
        tokens = self._prefix_and_insertion()
        return not self._kept or collected(self._engine, self._original, self.parsing, tokens).is_thinking

    def _changed(self, segment: Segment) -> Segment:
        options, given = self._options, self._given
        segment = replace(
            segment,
            sampling=self._sampling(segment.sampling),
            answer_stops=options.stops if "stops" in given else segment.answer_stops,
            stop_on_loop=options.stop_on_loop if "stop_on_loop" in given else segment.stop_on_loop,
            inserted=self._inserted,
        )
        if given & BUDGET_OPTIONS.keys():
            segment = replace(segment, budget=self._budget(segment.budget), answer_now=None)
        if self._changes.answer_now:
            segment = replace(segment, answer_now=closing_budget(self._engine.tokenizer, self.parsing, segment))
        return segment

    def _sampling(self, before: Sampling) -> Sampling:
        options = self._options
        if not self._given - {"max_tokens"}:
            return before
        numbers = {name: getattr(before, name) for name in SAMPLING_SETTINGS} | dict(options.sampling)
        seed = options.seed if options.seed >= 0 else secrets.randbelow(SEEDS)
        quiet = replace(self._builder, note=lambda _: None)  # its notes would be about the settings that are kept
        new = quiet.sampling(replace(options, sampling=numbers, seed=seed), names_for_errors())
        if "ignore_eos" in self._given and new.banned and self._original.grammar:
            raise BadInput("--ignore-eos cannot be used with a schema, a grammar or a rule for tool calls.")
        others = {"seed": "seed", "logit_bias": "biases", "dry_breakers": "dry_breakers", "ignore_eos": "banned"}
        return replace(
            new, **{name: getattr(before, name) for option, name in others.items() if option not in self._given}
        )

    def _budget(self, before: ThinkingBudget | None) -> ThinkingBudget | None:
        options, given = self._options, self._given & BUDGET_OPTIONS.keys()
        if before and before.least and "reasoning_min" not in given:
            options = replace(options, reasoning_min=before.least)
        new = budget_of(self._engine.tokenizer, self.parsing, options)
        if not before:
            return None if new == budget_of(self._engine.tokenizer, self.parsing, GenerateOptions()) else new
        changed = {BUDGET_OPTIONS[name]: getattr(new, BUDGET_OPTIONS[name]) for name in given}
        return replace(replace(before, extension=before.extension or new.extension), **changed)

    def _shift(self, before: ContextShift | None) -> ContextShift | None:
        options, given = self._options, self._given
        if not given & {"context_shift", "keep"}:
            return before
        if "context_shift" not in given:
            options = replace(options, context_shift=before is not None)
        new = self._builder.shift(self._original.prompt, options, names_for_errors())
        if not new or not before:
            return new and replace(new, context=self._engine.context)
        return replace(before, keep=new.keep) if "keep" in given else before

    def _encoded(self, text: str) -> tuple[int, ...]:
        """Of the special tokens, only the tags of a thought are read as such."""
        if not text:
            return ()
        tokenizer, thought = self._engine.tokenizer, self.parsing.thought
        encode_within(tokenizer, text, self._engine.longest)  # it refuses a text that is far too long
        tags = [tag for tag in (thought.opening, thought.closing) if tag in tokenizer.vocabulary.specials]
        ids: list[int] = []
        for part in re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]:
            ids += [tokenizer.vocabulary.specials[part]] if part in tags else tokenizer.encode_continuation(part)
        return tuple(ids)

    def _check_steering(self, job: Job) -> None:
        kept, request = self._kept, job.request
        if job.has_stopped or (kept and kept[-1].id in request.ends):
            if self._inserted:
                raise BadInput(f"The reply ends with token {len(kept) - 1}, so nothing can follow it. Lower --at.")
            note("the reply has ended, so there is no thought to close")
            return
        if self._changes.answer_now and not self._may_be_thinking():
            note(f"no thought is open at token {len(kept):,}, so the reply goes on as it is")
        if request.grammar and self._inserted:
            from longdraft.runtime.generation.constraint import Constraint, grammar_tokenizer  # it imports llguidance

            vocabulary = self._engine.target.architecture.vocabulary
            constraint = Constraint(request.grammar, grammar_tokenizer(self._engine.tokenizer, vocabulary))
            if not constraint.allows([token.id for token in self._prefix_and_insertion()]):
                raise BadInput("The text of --insert breaks the run's schema or grammar at that place.")

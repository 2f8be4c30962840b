"""Writes the grammar of a whole reply: a free thought, and then JSON, a user's grammar or tool calls."""

from dataclasses import dataclass

from longdraft.gguf_loader.reply_formats import CallFormat, ThoughtFormat
from longdraft.runtime.chat.call_grammar import CallGrammar
from longdraft.runtime.chat.lark import Lark, either, literal, without
from longdraft.runtime.chat.schemas import Schema
from longdraft.runtime.chat.tool_calls import starts_of


@dataclass(frozen=True)
class CallRules:
    format: CallFormat
    tools: dict[str, Schema | None]  # those that may be called. One with no schema takes any arguments.
    required: bool
    parallel: bool


@dataclass(frozen=True)
class ReplyGrammar:
    thought: ThoughtFormat | None  # None if the model writes no thoughts
    thinking: bool | None  # whether the prompt ends inside a thought; None if the reply may open one

    def text(self, schema: Schema | None = None, lark: str | None = None, calls: CallRules | None = None) -> str:
        """With `calls` that are not required, the reply may be either those or the answer."""
        rules, endings = Lark(), []
        # A reader finds calls in a thought too, and those that lack their opening. Neither could be enforced.
        is_strict = calls is not None and (calls.required or any(each is not None for each in calls.tools.values()))
        openings = [tag for tag in starts_of((calls.format,)) if tag != "{"] if calls and is_strict else []
        thought = self._thought(rules, openings)
        answer = rules.json(schema) if schema is not None else lark and rules.rule(f"%lark {{\n{lark}\n}}")
        if answer and not (calls and calls.required):
            has_header = self.thought and self.thought.answer_opening and self.thinking is not False
            endings.append(
                f"{literal(self.thought.answer_opening)} {answer}" if self.thought and has_header else answer
            )
        if calls:
            grammar = CallGrammar(rules, calls.format, calls.tools)
            first = literal(grammar.trigger)
            if not answer and not calls.required:
                endings.append(f"{rules.terminal(without(*openings))}?")
                first = rules.lexeme(f"{without(*openings)} {first}")
            endings.append(f"{first} {grammar.after_trigger(calls.parallel)}")
        return rules.text(f"{thought} {either(endings)}")

    def _thought(self, rules: Lark, forbidden: list[str]) -> str:
        if not self.thought or self.thinking is False:
            return ""
        rest = f"{without(*forbidden)} {literal(self.thought.closing)}"
        after = literal(self.thought.next_message) if self.thought.next_message else r"/\n{1,2}/?"
        if self.thinking:
            return f"{rules.lexeme(rest)} {after}"
        return f"({rules.lexeme(f'{literal(self.thought.opening)} {rest}')} {after})?"

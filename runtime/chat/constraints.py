"""Decides what a request's schema, grammar and tool choice enforce, and refuses those that cannot be compiled."""

import functools
import re
from collections.abc import Callable

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.reply_formats import CallFormat
from longdraft.runtime.chat import schemas
from longdraft.runtime.chat.reply_grammar import CallRules, ReplyGrammar
from longdraft.runtime.chat.sandbox import SandboxError, sandbox
from longdraft.runtime.chat.schemas import Schema
from longdraft.runtime.chat.tools import Tools, seconds_for
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.options import GenerateOptions

Note = Callable[[str], None]

MAX_GBNF_CHARACTERS = 256 << 10
# Such as `<think>` or `!<[10]>`. Texts in quotes, character classes and comments are matched too, and so skipped.
_TOKEN_RULE = re.compile(r'"(?:[^"\\]|\\.)*+"?|\[(?:[^]\\]|\\.)*+]?|#[^\n]*|(!?<[^<>\s]+>)', re.DOTALL)


def constraint_of(grammar: ReplyGrammar, parsing: ParseSettings, options: GenerateOptions, note: Note) -> str | None:
    """The grammar of the whole reply, or None if the reply is free."""
    schema = lark = None
    if options.schema is not None:
        if options.grammar is not None:
            raise BadInput("A reply cannot keep to both a JSON schema and a grammar. Leave one out.")
        if not isinstance(options.schema, dict):
            raise BadInput("""A JSON schema must be an object, such as '{"type": "integer"}', or '{}' for any JSON.""")
        schemas.check_limits(options.schema, "The JSON schema")
        schema = _enforced_schema(options.schema, "the JSON schema", note)
    elif options.grammar is not None:
        lark = _lark_of_gbnf(options.grammar)
    calls = _call_rules(parsing, options, note)
    if schema is None and lark is None and calls is None:
        return None
    text = grammar.text(schema, lark, calls)
    if error := _grammar_error(text, len(parsing.tools.schemas) if parsing.tools else 0):
        subject = "JSON schema" if schema is not None else "grammar" if lark else "tools' schemas"
        raise BadInput(f"The {subject} cannot be used: {error}")
    return text


def _call_rules(parsing: ParseSettings, options: GenerateOptions, note: Note) -> CallRules | None:
    tools, form, required = parsing.tools, parsing.calls, options.tool_choice == "required"
    if required and not (tools and form):
        raise BadInput("A tool call is required, but there are no tools, or none whose calls can be read.")
    if not tools or not form:
        return None
    has_answer_rules = options.schema is not None or options.grammar is not None
    if not (required or tools.strict or has_answer_rules) and options.parallel_calls:
        return None
    if options.tool_name is not None and options.tool_name not in tools:
        raise BadInput(f"The tool choice names {options.tool_name!r:.60}, which is not among the tools.")
    names = list(tools.schemas) if options.tool_name is None else [options.tool_name]
    parallel = options.parallel_calls and options.tool_name is None
    return CallRules(form, _enforced_tools(form, tools, names, required, note), required, parallel)


@functools.lru_cache(64)
def _grammar_error(text: str, tool_count: int) -> str | None:
    """The grammar is compiled in the sandbox first, since one that is too deep would crash the worker."""
    try:
        sandbox.call("check_grammar", text, seconds=seconds_for(tool_count))
    except SandboxError as error:
        return f"{error!s:.300}"
    return None


def _lark_of_gbnf(gbnf: str) -> str:
    if len(gbnf) > MAX_GBNF_CHARACTERS:
        raise BadInput(f"The grammar is longer than the limit of {MAX_GBNF_CHARACTERS:,} characters.")
    if rule := next(filter(None, _TOKEN_RULE.findall(gbnf)), None):
        raise BadInput(
            f"The grammar has the token rule {rule:.60}, and GBNF's token rules are not supported. "
            "Write the token's text in quotes. The grammar starts after the thought, so <think> needs no rule."
        )
    try:
        lark: str = sandbox.call("convert_gbnf", gbnf)
    except SandboxError as error:
        raise BadInput(f"The grammar cannot be used: {error!s:.300}") from error
    return lark


def _enforced_schema(schema: Schema, subject: str, note: Note) -> Schema:
    enforceable, left_out = schemas.enforceable(schema)
    if left_out:
        note(f"these rules of {subject} are only checked afterwards, where they can be: {'; '.join(left_out)}")
    return enforceable


def _enforced_tools(
    form: CallFormat, tools: Tools, names: list[str], required: bool, note: Note
) -> dict[str, Schema | None]:
    """A strict tool is held to its schema, or refused. In a required call, any other is held to it if it can be."""
    enforced: dict[str, Schema | None] = dict.fromkeys(names)
    for name in names:
        if required or name in tools.strict:
            enforced[name] = _enforced_schema(tools.schemas[name], f"the tool {name:.60}", note)

    def error_of(these: dict[str, Schema | None]) -> str | None:
        return _grammar_error(ReplyGrammar(None, False).text(calls=CallRules(form, these, True, False)), len(these))

    if error_of(enforced):
        for name, schema in list(enforced.items()):
            if schema is not None and (error := error_of({name: schema})):
                if name in tools.strict:
                    raise BadInput(f"The schema of the strict tool {name:.60} cannot be enforced: {error}")
                note(f"the arguments of {name:.60} are only checked afterwards: {error}")
                enforced[name] = None
    return enforced

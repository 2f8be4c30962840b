"""How each family of models writes thoughts and tool calls.

The tokenizer, the reply parser, the thinking budget and the grammars all read these tables. Run files store the names.
The strings are as the family's chat template writes them. A reader accepts more or less white space between tags.
"""

from collections.abc import Collection, Iterator
from dataclasses import astuple, dataclass
from typing import Any


@dataclass(frozen=True)
class ThoughtFormat:
    name: str
    opening: str
    closing: str
    # The rest are for a family whose reply is a series of messages, any of which can be a thought.
    next_message: str = ""
    answer_opening: str = ""
    other_headers: tuple[str, ...] = ()
    call_header: str = ""  # comes before a block of calls, with the tool's name in place of {}


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object follows the tool's name."""


@dataclass(frozen=True)
class JsonCall:
    """One JSON object holds the tool's name, and its arguments under `key`."""

    key: str = "arguments"


@dataclass(frozen=True)
class TaggedArguments:
    """`key_opening KEY text_opening VALUE value_closing`, with no escapes."""

    key_opening: str
    text_opening: str
    value_closing: str
    json_opening: str = ""  # opens a value that is JSON. If there is none, the tool's schema tells which values are.


@dataclass(frozen=True)
class KeywordArguments:
    """`KEY assignment VALUE`, with commas between. Values are JSON, or Python's literals."""

    assignment: str
    raw_quote: str = ""  # a family's own quote, inside which nothing is escaped


@dataclass(frozen=True)
class CallFormat:
    """A block of calls is `opening after_opening CALL separator CALL closing`.

    A call is `call_opening NAME name_closing ARGUMENTS call_closing`.
    """

    name: str
    opening: str
    arguments: JsonArguments | JsonCall | TaggedArguments | KeywordArguments
    closing: str = ""
    after_opening: str = ""
    call_opening: str = ""
    name_closing: str = ""
    call_closing: str = ""
    separator: str | None = None  # None if each call has a block of its own
    header_end: str = ""  # the end of `name_closing`. Before it, a model may put other things, such as the call's id.
    other_openings: tuple[str, ...] = ()
    id_length: int | None = None  # that the template demands of a call's id
    id_pattern: str = ""  # of the ids that the model knows, from the tool's name and the call's index in its turn
    hint: str = ""  # words that mark a template of the family which never writes a call itself


THINK = ThoughtFormat("think", "<think>", "</think>")
THOUGHT_FORMATS = (
    ThoughtFormat(
        "gpt-oss",
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_message="<|start|>assistant",
        answer_opening="<|channel|>final<|message|>",
        other_headers=("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    ),
    ThoughtFormat(
        "muse",
        "to=self<|message|>",
        "<|eom|>",
        next_message="<|start|>assistant",
        answer_opening="to=user<|message|>",
        call_header="to={}<|message|>",
    ),
    ThoughtFormat("gemma", "<|channel>thought", "<channel|>"),
    ThoughtFormat("mistral", "[THINK]", "[/THINK]"),
    ThoughtFormat("seed", "<seed:think>", "</seed:think>"),
    THINK,
)


def _functions(name: str, tag: str) -> CallFormat:
    return CallFormat(
        name,
        f"<{tag}>",
        TaggedArguments("\n<parameter=", ">\n", "\n</parameter>"),
        f"\n</{tag}>",
        call_opening="\n<function=",
        name_closing=">",
        call_closing="\n</function>",
    )


def _invocations(name: str, tag: str, prefix: str, text_opening: str = '">', json_opening: str = "") -> CallFormat:
    return CallFormat(
        name,
        f"<{tag}>",
        TaggedArguments(f'\n<{prefix}parameter name="', text_opening, f"</{prefix}parameter>", json_opening),
        f"\n</{tag}>",
        call_opening=f'\n<{prefix}invoke name="',
        name_closing='">',
        call_closing=f"\n</{prefix}invoke>",
        separator="",
    )


def _dsml(name: str, tag: str) -> CallFormat:
    return _invocations(name, f"｜DSML｜{tag}", "｜DSML｜", '" string="true">', '" string="false">')


def _json_array(name: str, opening: str, closing: str = "", id_length: int | None = None) -> CallFormat:
    return CallFormat(name, opening, JsonCall(), f"]{closing}", after_opening="[", separator=", ", id_length=id_length)


def _deepseek(name: str, before_name: str, after_name: str, after_arguments: str) -> CallFormat:
    return CallFormat(
        name,
        "<｜tool▁calls▁begin｜>",
        JsonArguments(),
        "<｜tool▁calls▁end｜>",
        call_opening=f"<｜tool▁call▁begin｜>{before_name}",
        name_closing=after_name,
        call_closing=f"{after_arguments}<｜tool▁call▁end｜>",
        separator="\n",
    )


HERMES = CallFormat("hermes", "<tool_call>", JsonCall(), "\n</tool_call>", call_opening="\n")
QWEN_CODER = _functions("qwen3-coder", "tool_call")
DEEPSEEK_V4 = _dsml("deepseek-v4", "tool_calls")

# These are read whatever the template is, since a model often falls back on a form that it was also trained on.
COMMON_CALL_FORMATS = HERMES, QWEN_CODER, DEEPSEEK_V4
CALL_FORMATS = (
    *COMMON_CALL_FORMATS,
    CallFormat(
        "glm",
        "<tool_call>",
        TaggedArguments("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>"),
        "\n</tool_call>",
    ),
    _dsml("deepseek-v3.2", "function_calls"),
    _deepseek("deepseek-r1", "function<｜tool▁sep｜>", "\n```json\n", "\n```"),
    _deepseek("deepseek-v3.1", "", "<｜tool▁sep｜>", ""),
    CallFormat("mistral", "[TOOL_CALLS]", JsonArguments(), name_closing="[ARGS]", header_end="[ARGS]", id_length=9),
    _json_array("mistral-nemo", "[TOOL_CALLS]", id_length=9),
    CallFormat(
        "gemma",
        "<|tool_call>",
        KeywordArguments(":", raw_quote='<|"|>'),
        "<tool_call|>",
        call_opening="call:",
        name_closing="{",
        call_closing="}",
    ),
    CallFormat(
        "gpt-oss",
        "<|channel|>commentary to=functions.",
        JsonArguments(),
        name_closing=" <|constrain|>json<|message|>",
        header_end="<|message|>",
        other_openings=("<|channel|>analysis to=functions.", "to=functions."),
    ),
    CallFormat(
        "lfm2",
        "<|tool_call_start|>",
        KeywordArguments("="),
        "]<|tool_call_end|>",
        after_opening="[",
        name_closing="(",
        call_closing=")",
        separator=", ",
        hint="List of tools: ",
    ),
    CallFormat(
        "kimi-k2",
        "<|tool_calls_section_begin|>",
        JsonArguments(),
        "<|tool_calls_section_end|>",
        call_opening="<|tool_call_begin|>functions.",
        name_closing=":0<|tool_call_argument_begin|>",
        call_closing="<|tool_call_end|>",
        separator="",
        header_end="<|tool_call_argument_begin|>",
        id_pattern="functions.{}:{}",
    ),
    _functions("seed", "seed:tool_call"),
    _invocations("minimax-m2", "minimax:tool_call", ""),
    _invocations("muse", "atem:function_calls", "atem:"),
    _json_array("nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    _json_array("apriel", "<tool_calls>", "</tool_calls>"),
    CallFormat("llama-3", "", JsonCall("parameters")),  # it has no tags, so it comes last
)


def printed_tags(specials: Collection[str]) -> set[str]:
    """The special tokens that replies are read by. They print even where a file marks them as control tokens."""
    tags = set()
    for each in (*THOUGHT_FORMATS, *CALL_FORMATS):
        # A family's other tags count only if the vocabulary has its opening. Elsewhere `<|end|>` just ends a turn.
        if any(len(special) > 2 and special in each.opening for special in specials):
            markup = "\0".join(_strings(astuple(each)[1:]))
            tags |= {special for special in specials if len(special) > 2 and special in markup}
    return tags


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, tuple):
        for each in value:
            yield from _strings(each)

"""Finds out what a chat template expects and how its model replies, by rendering sample conversations."""

import json
import re
from functools import cached_property
from typing import Any

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.reply_formats import CALL_FORMATS, THINK, THOUGHT_FORMATS, CallFormat, ThoughtFormat
from longdraft.gguf_loader.tokenizers.vocabulary import Vocabulary
from longdraft.runtime.chat.messages import Message
from longdraft.runtime.chat.reply_parser import CallArguments, CallStart, ReplyParser
from longdraft.runtime.chat.template import render
from longdraft.runtime.chat.tools import Tools

_EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"
_MARK = re.compile(r"mark-\d+-\w+")
_USER = {"role": "user", "content": "first-question"}
_NO_THOUGHT = {"reasoning_content": ""}
_ARGUMENTS = {"city": "sample-value"}
_SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}, "required": ["city"]}
_TOOL = {"type": "function", "function": {"name": "sample_tool", "description": "Looks.", "parameters": _SCHEMA}}


class TemplateTraits:
    """Each is found when it is first needed."""

    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self.source = source
        self._specials = vocabulary.specials
        self._kept: dict[tuple[str, bool], bool] = {}

    @cached_property
    def thought(self) -> ThoughtFormat | None:
        """None if neither the template nor the vocabulary has the tags."""
        in_template = [each for each in THOUGHT_FORMATS if each.opening in self.source]
        in_vocabulary = [each for each in THOUGHT_FORMATS if each.opening in self._specials]
        if THINK.closing in self.source:
            in_template.append(THINK)
        return next(iter(in_template + in_vocabulary), None)

    @cached_property
    def before_thought_closing(self) -> str:
        """A newline, if the template writes the closing tag on a line of its own."""
        closing = self.thought.closing if self.thought else THINK.closing
        return "\n" if f"\n{closing}" in self.source or rf"\n{closing}" in self.source else ""

    @cached_property
    def calls(self) -> CallFormat | None:
        """The format that reads a call as the template writes it. None if there is no such format."""
        written = self._sample_call(_ARGUMENTS) or self._sample_call(json.dumps(_ARGUMENTS))
        if "sample-value" in written:
            after_question = written.rpartition(_USER["content"])[2]
            return next((each for each in CALL_FORMATS if _reads_sample(each, after_question)), None)
        # The template leaves calls out of the history, so only its words or the vocabulary can tell.
        tagged = [each for each in CALL_FORMATS if each.opening]
        named = [each for each in tagged if each.opening in self.source or (each.hint and each.hint in self.source)]
        named.sort(key=lambda each: not (each.call_opening.strip() and each.call_opening.strip() in self.source))
        return next(iter(named + [each for each in tagged if each.opening in self._specials]), None)

    @cached_property
    def wants_arguments_as_text(self) -> bool:
        return not self._sample_call(_ARGUMENTS) and bool(self._sample_call(json.dumps(_ARGUMENTS)))

    def keeps(self, sample: str, has_tools: bool = True) -> bool:
        """Whether it renders a sample conversation whole and in order. Each word of the sample is a message."""
        if sample != "user" and not self.keeps("user", has_tools):  # No rewriting would help, so none is asked for.
            return True
        if (sample, has_tools) not in self._kept:
            messages = [self.completed(self._sample_message(kind, index)) for index, kind in enumerate(sample.split())]
            text = self._rendered(messages, [_TOOL] if has_tools else self.no_tools, adds_prompt=True)
            places = [[text.find(mark) for mark in _MARK.findall(json.dumps(message))] for message in messages]
            starts = [min(own) for own in places if own]
            # Some templates show the first system message later on.
            ordered = starts[1:] if messages[0]["role"] == "system" else starts
            self._kept[sample, has_tools] = min(starts) >= 0 and ordered == sorted(ordered)
        return self._kept[sample, has_tools]

    def completed(self, message: Message) -> Message:
        """A reply with no thought gets an empty one, if the template needs that field."""
        if message["role"] == "assistant" and self._needs_thoughts:
            return _NO_THOUGHT | message
        return message

    @cached_property
    def _needs_thoughts(self) -> bool:
        reply = {"role": "assistant", "content": "first-answer"}
        return not self._rendered([_USER, reply, _USER]) and bool(self._rendered([_USER, reply | _NO_THOUGHT, _USER]))

    @cached_property
    def no_tools(self) -> list[Message] | None:
        """The variable `tools` of a conversation without any. A template that is only for tools needs a list."""
        return [] if not self._rendered([_USER]) and self._rendered([_USER], []) else None

    @cached_property
    def takes_bare_tools(self) -> bool:
        """Whether it takes a tool that has only a name."""
        return "sample_tool" in self._rendered([_USER], [{"type": "function", "function": {"name": "sample_tool"}}])

    @cached_property
    def takes_type_lists(self) -> bool:
        """Whether it takes an argument with several types, as OpenAI's strict mode writes an optional one."""
        parameters = {"type": "object", "properties": {"city": {"type": ["string", "null"], "description": "Where."}}}
        function = {"name": "sample_tool", "description": "Looks.", "parameters": parameters}
        return "sample_tool" in self._rendered([_USER], [{"type": "function", "function": function}])

    def nearest_effort(self, level: str) -> str:
        """The level itself, unless it is a known one that the template refuses. Of two as near, the higher wins."""
        if level not in _EFFORTS:
            return level
        wanted = _EFFORTS.index(level)
        return min(reversed(self._efforts), key=lambda each: abs(_EFFORTS.index(each) - wanted), default=level)

    @cached_property
    def _efforts(self) -> list[str]:
        return [level for level in _EFFORTS if self._rendered([_USER], adds_prompt=True, reasoning_effort=level)]

    @cached_property
    def between_parts(self) -> str:
        """What it puts between the parts of a message's content, or a newline if it takes no parts."""
        text = self._rendered([{"role": "user", "content": [{"type": "text", "text": f"part-{n}"} for n in (1, 2)]}])
        between, found, _ = text.partition("part-1")[2].partition("part-2")
        return between if found and not between.strip() else "\n"

    def _sample_call(self, arguments: Any) -> str:
        call = {"id": "call12345", "type": "function", "function": {"name": "sample_tool", "arguments": arguments}}
        reply = self.completed({"role": "assistant", "content": "", "tool_calls": [call]})
        return self._rendered([_USER, reply], [_TOOL])

    def _sample_message(self, kind: str, index: int) -> Message:
        """`kind` is a role, `empty`, `result`, `calls`, or `call` after any of `thought+` and `text+`."""
        text = f"mark-{index}-text"
        if kind == "result":
            return {"role": "tool", "tool_call_id": "call00000", "content": text}
        if "call" not in kind:
            return {"role": "assistant", "content": ""} if kind == "empty" else {"role": kind, "content": text}
        message: Message = {"role": "assistant", "content": text if "text" in kind else "", "tool_calls": []}
        for number in range(2 if kind == "calls" else 1):
            arguments = {"city": f"mark-{index}-call{number}"}
            function = {
                "name": "sample_tool",
                "arguments": json.dumps(arguments) if self.wants_arguments_as_text else arguments,
            }
            message["tool_calls"].append({"id": f"call0000{number}", "type": "function", "function": function})
        return message | {"thinking": "A thought."} if "thought" in kind else message

    def _rendered(
        self, messages: list[Message], tools: list[Message] | None = None, adds_prompt: bool = False, **more: Any
    ) -> str:
        """Empty if the template refuses them."""
        variables = {"messages": messages, "tools": tools, "add_generation_prompt": adds_prompt} | more
        try:
            return render(self.source, variables | {"bos_token": "", "eos_token": ""})
        except BadInput:
            return ""


def _reads_sample(form: CallFormat, text: str) -> bool:
    if form.opening not in text and not form.other_openings:
        return False
    if not form.opening and '"parameters"' not in text:  # other families put tags around the same JSON
        return False
    pieces = ReplyParser(False, False, Tools([{"name": "sample_tool"}], ""), calls=(form,)).push(text, is_last=True)
    arguments = "".join(piece.text for piece in pieces if isinstance(piece, CallArguments))
    return CallStart("sample_tool") in pieces and "".join(arguments.split()).startswith('{"city":"sample-value"')

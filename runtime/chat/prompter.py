"""Makes the prompt for a conversation: it chooses the chat template, renders it, and continues an unfinished reply."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.gguf_loader.reply_formats import THINK, ThoughtFormat
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.chat.chat_input import ChatInput
from longdraft.runtime.chat.fitting import fitted, fitted_tools, with_plain_text
from longdraft.runtime.chat.messages import ClosedThought, Message
from longdraft.runtime.chat.template import RenderedChat, date_for
from longdraft.runtime.chat.template_traits import TemplateTraits
from longdraft.runtime.chat.turn_order import GO_ON, with_last_replies_joined
from longdraft.runtime.options import GenerateOptions, Spell, fixed_date
from longdraft.runtime.request import EMPTY_PROMPT

_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class ChatPrompt(NamedTuple):
    rendered: RenderedChat
    traits: TemplateTraits
    thinking: bool | None  # whether it ends inside a thought; None if the reply may open one
    is_thinking_off: bool
    date: str | None  # that the template printed


def is_thinking(prompt: str, thought: ThoughtFormat) -> bool | None:
    """Whether the prompt ends by opening a thought, or by closing one. None if it does neither."""
    tail = prompt.rstrip()
    if tail.endswith(thought.opening):
        return True
    return False if tail.endswith(thought.closing) else None


class Prompter:
    def __init__(self, template: str, tool_template: str, tokenizer: Tokenizer) -> None:
        """Some models have a second template, for conversations with tools."""
        self.plain = TemplateTraits(template, tokenizer.vocabulary)
        self.with_tools = TemplateTraits(tool_template, tokenizer.vocabulary) if tool_template else self.plain
        self._tokenizer = tokenizer
        self._fixed_date = fixed_date()

    @classmethod
    def of(cls, file: ModelFile, tokenizer: Tokenizer, template: str | None) -> "Prompter | None":
        """`template` replaces the file's own. Return None for raw text."""
        tool_template = ""
        if template is None:
            template = file.value("tokenizer.chat_template", str, "")
            tool_template = file.value("tokenizer.chat_template.tool_use", str, "")
        return cls(_CHATML if template == "chatml" else template, tool_template, tokenizer) if template else None

    def prompt(
        self, chat: ChatInput, options: GenerateOptions, spell: Spell, note: Callable[[str], None]
    ) -> ChatPrompt:
        traits = self.with_tools if chat.tools else self.plain
        if not chat.is_conversation and not chat.messages[-1]["content"]:
            raise BadInput(EMPTY_PROMPT)
        if chat.tools and "tools" not in traits.source:
            raise BadInput("The chat template has no place for tools. Give another with --chat-template-file.")
        messages, unfinished = list(chat.messages), None
        if len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            if options.schema is None and options.grammar is None and options.tool_choice != "required":
                *messages, unfinished = with_last_replies_joined([with_plain_text(x, traits) for x in messages])
            else:
                note("a constrained reply starts a new turn, and does not continue the assistant's last message")
        messages = fitted(messages or [{"role": "user", "content": GO_ON}], traits, bool(chat.tools), note)
        tools = fitted_tools(chat.tools.described, traits) if chat.tools else traits.no_tools
        variables = _variables(traits, options, spell, note)
        date = date_for(traits.source, options.date or self._fixed_date or datetime.now())
        rendered = RenderedChat(traits.source, messages, self._tokenizer, variables, tools, date)
        thought = traits.thought or THINK
        thinking = is_thinking(rendered.text, thought)
        if unfinished:
            thinking = _continue(rendered, unfinished, thought, thinking)
        is_thinking_off = "enable_thinking" in traits.source and not variables["enable_thinking"]
        return ChatPrompt(rendered, traits, thinking, is_thinking_off, date)


def _variables(
    traits: TemplateTraits, options: GenerateOptions, spell: Spell, note: Callable[[str], None]
) -> dict[str, Any]:
    keeps = options.keeps_thoughts
    variables: dict[str, Any] = {"enable_thinking": True, "preserve_thinking": keeps}
    variables |= dict.fromkeys(("clear_thinking", "drop_thinking", "truncate_history_thinking"), not keeps)
    variables |= options.template_variables
    for name in ("enable_thinking", "reasoning_effort"):
        if (value := getattr(options, name)) is not None:
            variables[name] = value
            if name not in traits.source:
                note(f"{spell(name)} has no effect: the chat template does not use {name}")
    level = variables.get("reasoning_effort")
    if isinstance(level, str) and "reasoning_effort" in traits.source:
        variables["reasoning_effort"] = nearest = traits.nearest_effort(level)
        if nearest != level:
            note(f"the chat template has no reasoning effort {level}, so {nearest} is used")
    return variables


def _continue(rendered: RenderedChat, message: Message, tags: ThoughtFormat, thinking: bool | None) -> bool | None:
    """Add the start of the assistant's reply. Return whether the prompt then ends inside a thought."""
    thought, answer = message.get("reasoning_content", ""), message["content"]
    is_closed = isinstance(thought, ClosedThought)
    if not thought and answer.lstrip().startswith(tags.opening) and tags.closing not in answer:
        thought = answer.lstrip().removeprefix(tags.opening).lstrip("\n")
        rendered.add("" if thinking else f"{tags.opening}\n", thought)
        return True
    if (thought or is_closed) and thinking is not False:
        rendered.add("" if thinking else f"{tags.opening}\n", thought)
        thinking = True
    if not answer and not is_closed:
        return thinking
    if thinking:
        rendered.add(tags.closing + tags.next_message if tags.next_message else f"\n{tags.closing}\n\n")
    rendered.add(tags.answer_opening, answer)
    return False

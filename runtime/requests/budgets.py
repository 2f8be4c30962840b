"""Turns the options on a thought's length into a `ThinkingBudget`, which holds tokens."""

from dataclasses import replace

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.tokenizers.tokenizer import Tokenizer
from longdraft.runtime.chat.transcript import ParseSettings
from longdraft.runtime.options import GenerateOptions
from longdraft.runtime.request import Segment, ThinkingBudget

# The field of `ThinkingBudget` that each of these options sets.
BUDGET_OPTIONS = {
    "reasoning_budget": "tokens",
    "budget_message": "message",
    "reasoning_min": "least",
    "reasoning_extend": "extension",
}


def budget_of(tokenizer: Tokenizer, parsing: ParseSettings, options: GenerateOptions) -> ThinkingBudget:
    tags, text = parsing.thought, options.budget_message
    if not text.endswith(parsing.before_closing):  # SmolLM3 thinks on if the tag comes in the middle of a line.
        text += parsing.before_closing
    message = tokenizer.encode_plain(text)
    *before_opening, opening = tokenizer.encode(tags.opening, adds_bos=False)
    closing, text_tags = tokenizer.vocabulary.specials.get(tags.closing), None
    if closing is None:
        *rest, closing = tokenizer.encode_continuation(tags.closing)
        message, text_tags = message + rest, (tags.opening, tags.closing)
    budget = ThinkingBudget(
        options.reasoning_budget, tuple(message), opening, closing, tuple(before_opening), text_tags=text_tags
    )
    if not options.reasoning_min:
        return budget
    if text_tags:
        raise BadInput(f"--reasoning-min needs a model that has a token for {tags.closing}, and this one has none.")
    if not (extension := tokenizer.encode_continuation(options.reasoning_extend)):
        raise BadInput("--reasoning-extend is empty. Give the text with which the model is to think on.")
    return replace(budget, least=options.reasoning_min, extension=tuple(extension))


def closing_budget(tokenizer: Tokenizer, parsing: ParseSettings, segment: Segment) -> ThinkingBudget:
    """For "answer now". It is a budget of 0, with the segment's own message if that has one."""
    return replace(segment.budget or budget_of(tokenizer, parsing, GenerateOptions()), tokens=0)

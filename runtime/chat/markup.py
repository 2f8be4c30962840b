"""The tags that models put around thoughts and tool calls."""

from gguf_loader.tokenizer import Tokenizer

THOUGHT = "<think>", "</think>"
DSML = "｜DSML｜"
CALLS = {"<tool_call>": "</tool_call>", f"<{DSML}tool_calls>": f"</{DSML}tool_calls>"}

_TAIL = 8  # tokens


def is_thinking(prompt: list[int], tokenizer: Tokenizer) -> bool | None:
    """Whether the prompt ends by opening a thought, or by closing one. None if it does neither."""
    tail = b"".join(tokenizer.piece(token) or b"." for token in prompt[-_TAIL:]).rstrip()
    opened, closed = (tail.endswith(tag.encode()) for tag in THOUGHT)
    return opened if opened or closed else None

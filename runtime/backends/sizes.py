"""Sizes that the back ends and the memory plan share. Planning imports no torch, so that it answers at once."""

ROW_ALIGNMENT = 16  # rows of activations are padded with zeros to a multiple of this many values
ATTENTION_PART = 256  # keys are cut at multiples of this position, and the parts merged in order
MAX_SCORED_ROWS = 16  # in a step: the last token and up to 15 drafts
MAX_HEAD_SIZE = 512
MAX_EXPERTS, MAX_USED_EXPERTS = 4096, 16  # in a layer, and for one token
SMALLEST_SCORE_SUM = 1e-20  # normalized routing weights are divided by at least this
STREAMS = 4  # in a residual with hyper-connections
MAX_INDEX_FEATURES = 1 << 14  # in all the heads of an indexer


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def step_widths(chunk: int) -> list[int]:
    """The widths that are captured. Rows past the live count cost next to nothing, so two serve every step."""
    return sorted({MAX_SCORED_ROWS, max(chunk, MAX_SCORED_ROWS)})

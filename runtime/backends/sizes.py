"""Sizes that the back ends and the memory plan share. Planning imports no torch, so that it answers at once."""

from typing import NamedTuple

ROW_ALIGNMENT = 16  # rows of activations are padded with zeros to a multiple of this many values
ATTENTION_PART = 256  # keys are cut at multiples of this position, and the parts merged in order
PAGE = ATTENTION_PART  # positions in a page of the KV cache. A page is one part, so paging changes no sum.
MAX_SPAN_ROWS = 16  # that one sequence verifies in a step: its last token and up to 15 drafts
MAX_DECODE_ROWS = 64  # a wider step runs the prefill kernels
MAX_SLOTS = 256
MAX_HEAD_SIZE = 512
MAX_SHARED_SIZE = 640  # of a vector that all heads read: a latent and its RoPE features
MAX_EXPERTS, MAX_USED_EXPERTS = 4096, 32  # in a layer, and for one token
SMALLEST_SCORE_SUM = 1e-20  # normalized routing weights are divided by at least this
STREAMS = 4  # in a residual with hyper-connections
MAX_CANDIDATES = 32  # tokens that a block drafter keeps for each position
MAX_INDEX_FEATURES = 1 << 14  # in all the heads of an indexer


class BatchShape(NamedTuple):
    """What a captured step is sized for. Rows past the live count cost next to nothing."""

    width: int  # the most rows
    spans: int  # the most sequences
    is_decode: bool  # whether a card uses its kernels for few rows, which split each sum among programs


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple

"""Tile sizes and grids.

Whatever decides the order of a sum follows from the card and the model's shapes, never from a step's rows.

`tuned.json` holds the settings that `benchmarks.tools.tune_cuda` has timed, by compute capability. The defaults
are chosen from the compiled kernels, and have not been timed.
"""

import json
import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import NamedTuple

from longdraft.gguf_loader.blocks import BLOCK_TYPES, FP8
from longdraft.runtime.backends.sizes import ceil_div, round_up

PANEL = 64  # weight rows in a program
TOKENS = 16  # rows of activations in a product on tensor cores
PARALLEL_ROWS = 4  # of a decoding step, whose quantized experts get programs of their own. Further rows share those.
FEW_TOKENS = 4  # rows of activations in a decoding step's product without tensor cores, unless there is only one
MAX_PREFILL_BATCHES = 8  # the most products of TOKENS rows that share one unpacking of the weights, in prefill
# The most columns that a program unpacks at a time. Segments end at its multiples. It cannot be tuned: Triton chooses
# from it which products share an `mma.sync`, so it decides the bits.
WIDEST_STEP = 256
MAX_WEIGHTS_PER_LAUNCH = 8  # the most weights in one launch
QUERIES = 16  # in a program of a decoding step's attention
COPY_BLOCK = 256  # values of a row in a program that only moves or adds them
STATE_VALUES = 16  # value features of a recurrent state in a program
FUSED_HIDDEN = 2048  # the largest expert whose SwiGLU is computed in the launch of its gate and up products
LOGIT_GROUP = 128  # the sampler keeps the maximum of each run of this many logits
LOGIT_CHUNK = 2048  # logits in a program of the sampler

MAX_REGISTERS = 255  # of a thread. Unless ptxas is given this, it may spill to fit one more program on an SM.
PROGRAMS = 512  # a split-K product aims for this many: about four for each SM of a large card
_SHORTEST_SEGMENT = 512
_ATTENTION_PROGRAMS = 256
SHARED_SPLITS = 16  # of DeepSeek-V4's keys

TABLE = Path(__file__).with_name("tuned.json")


def segment_columns(panels: int, columns: int) -> int:
    """Split-K: a row is summed in segments of this many columns, so that a matrix of few panels fills the card."""
    most_segments = max(min(PROGRAMS // panels, columns // _SHORTEST_SEGMENT), 1)
    return round_up(ceil_div(columns, most_segments), WIDEST_STEP)


def expert_segment_columns(rows: int, columns: int, used: int) -> int:
    """As `segment_columns`, for the panels of all the experts that one token uses."""
    return segment_columns(used * ceil_div(rows, PANEL), columns)


def attention_splits(kv_heads: int) -> int:
    """How many programs share the cache of one KV head in a decoding step."""
    return max(ceil_div(_ATTENTION_PROGRAMS, kv_heads), 4)


def attention_programs(work: int) -> int:
    """The grid size of a decoding step's attention. Programs loop over the work items, so few start only to exit."""
    return min(work, PROGRAMS)


def batch_programs(panels: int, pairs: int) -> int:
    """How many programs share the batches of one panel of the experts, in prefill."""
    return min(ceil_div(pairs, 4), ceil_div(4 * PROGRAMS, panels))


def scoring_programs(rows: int, blocks: int) -> int:
    """Programs that share the blocks of one row's entries. Each score is one program's, so their count changes none."""
    return min(blocks, ceil_div(4 * PROGRAMS, rows))


class AttentionTile(NamedTuple):
    keys: int  # read at a time
    queries: int  # in a program
    warps: int
    stages: int


@dataclass(frozen=True)
class IntegerTile:
    """What one program of an integer product computes. It changes no bit of any result."""

    tensor_cores: bool
    warps: int
    thread_rows: int  # of the weight
    tokens: int
    unrolled_runs: int  # of 32 columns. The compiler issues all their loads at once, so too many would spill.

    def blocks_per_step(self, block: int, columns: int) -> int:
        """In one round of the loop over a row's blocks."""
        most = max(32 * self.unrolled_runs // block, 1)
        return max(count for count in range(1, most + 1) if columns // block % count == 0)

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def rows(self) -> int:
        """With tensor cores, four threads share a row."""
        return self.threads * self.thread_rows // (4 if self.tensor_cores else 1)

    @property
    def thread_tokens(self) -> int:
        return self.tokens // 4 if self.tensor_cores else self.tokens

    @property
    def results(self) -> int:
        """Of one thread."""
        return self.thread_rows * self.thread_tokens

    @property
    def for_one_token(self) -> "IntegerTile | None":
        """A second tile for a decoding step, since with `dp4a` each idle token costs as much as a live one."""
        return None if self.tensor_cores or self.tokens > FEW_TOKENS else replace(self, tokens=1, unrolled_runs=8)

    @property
    def options(self) -> dict[str, int]:
        """Of the launch."""
        return {"num_warps": self.warps, "num_stages": 1, "maxnreg": MAX_REGISTERS}


@dataclass(frozen=True)
class Tuned:
    """None of these may change a bit of any result."""

    step_stages: int = 3
    prompt_batches: int = 4
    prompt_stages: int = 2
    attention_stages: int = 3
    dependent_launch: bool = True  # on sm_90 and later, a kernel may start while the one before it runs

    @classmethod
    def of(cls, capability: int) -> "Tuned":
        settings = json.loads(TABLE.read_bytes()).get(str(capability), {}).get("settings", {})
        return cls(**{each.name: settings.get(each.name, each.default) for each in fields(cls)})


@dataclass(frozen=True)
class Tiles:
    capability: int  # 90 for sm_90
    tuned: Tuned
    driver_version: int  # 12030 for CUDA 12.3

    @property
    def tensor_cores(self) -> bool:
        """Triton turns a dot product into scalar code on older cards, where large tiles spill."""
        return self.capability >= 80

    @property
    def dependent_launch(self) -> bool:
        """Drivers before CUDA 12.3 cannot capture it in a graph."""
        return self.capability >= 90 and self.driver_version >= 12030 and self.tuned.dependent_launch

    @property
    def step_warps(self) -> int:
        """Of a decoding step's product. Without tensor cores, one token has one thread for each row of a panel."""
        return 4 if self.tensor_cores else PANEL // 32

    def uses_integers(self, type_name: str, is_stack: bool) -> bool:
        """Whether a weight has the CPU's layout, and is multiplied by int8 activations."""
        return type_name in BLOCK_TYPES and (is_stack or not self.tensor_cores)

    def integer(self, is_decode: bool) -> IntegerTile:
        """A decoding step's tiles have few rows, so that one token fills a large card."""
        if self.tensor_cores:
            return IntegerTile(True, 2, 2, 8, 8) if is_decode else IntegerTile(True, 4, 4, 16, 4)
        return IntegerTile(False, 1, 1, FEW_TOKENS, 4) if is_decode else IntegerTile(False, 2, 2, 8, 1)

    def stages(self, wanted: int) -> int:
        """How many loop steps have their loads in flight."""
        return wanted if self.tensor_cores else 1

    def uses_tensor_cores(self, type_name: str) -> bool:
        return self.tensor_cores and type_name != "F32"

    def step_columns(self, type_name: str, columns: int) -> int:
        """Columns that a program unpacks at a time."""
        if not self.uses_tensor_cores(type_name):
            return 32
        kind = BLOCK_TYPES.get(type_name)
        # 16-bit floats, and the values that a grid type looks up, are prefetched and would fill shared memory.
        is_wide = kind.is_grid if kind else type_name != FP8
        most = 64 if is_wide else WIDEST_STEP
        return max(math.gcd(columns, most), 32)

    def batches(self, type_name: str) -> int:
        return self.tuned.prompt_batches if self.uses_tensor_cores(type_name) else 1

    def attention(self, features: int, cache_bits: tuple[int, int], is_prefill: bool) -> AttentionTile:
        """`features` is the head size, rounded up to a power of two. Only `keys` affects the order of a sum."""
        if not self.tensor_cores:
            return AttentionTile(keys=16, queries=QUERIES, warps=4, stages=1)
        key_bytes = features * max(*cache_bits, 16) // 8
        keys = max(min(16384 // key_bytes, 64), 16)
        stages = self.tuned.attention_stages if keys * key_bytes <= 16384 else 2  # more would not fit shared memory
        if not is_prefill or max(cache_bits) > 16:
            return AttentionTile(keys, QUERIES, 4, stages)
        # More queries share each reading of the keys, as far as their running sums fit the registers.
        outputs, most_queries = (8192, 64) if min(cache_bits) == 16 else (4096, 32)
        queries = max(min(outputs // features, most_queries), QUERIES)
        has_large_sums = features >= 512 or (features >= 128 and queries > QUERIES)
        return AttentionTile(keys, queries, 8 if has_large_sums else 4, stages)

    def shared_keys(self, block: int) -> int:
        """Keys that DeepSeek-V4's attention reads at a time. Entries that are chosen in blocks need more registers."""
        return 32 if self.tensor_cores and block == 1 else 16

    @property
    def scored_keys(self) -> int:
        """Keys that DeepSeek-V4's indexer reads at a time."""
        return 64 if self.tensor_cores else 16

    def dot_features(self, head_size: int) -> int:
        """Features in each dot product of DeepSeek-V4's queries and keys."""
        return math.gcd(head_size, 64 if self.tensor_cores else 32)

    def shared_values(self, head_size: int, is_prefill: bool) -> int:
        """Features of the result in one program. Each such program works out the scores again."""
        return math.gcd(head_size, 256 if is_prefill and self.tensor_cores else 128)

    def shared_warps(self, values: int) -> int:
        """Of a program that has so many features of the result. Its running sums must fit the registers."""
        return 8 if values > 128 else 4

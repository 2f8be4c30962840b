"""Tile settings. They follow from the card and the model's shapes, never from a step's rows, so they change no bit.

`tuned.json` holds those that `benchmarks.tune_cuda` can time, by compute capability. The defaults, and an
entry that names no card, are chosen from the compiled kernels and have not been timed.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from gguf_loader.blocks import BLOCK_TYPES
from runtime.backends.sizes import ceil_div, round_up

PANEL = 64  # weight rows in a program
TOKENS = 16  # rows of activations in every dot product, at every step width
WIDE = 8  # the most such products that share one unpacking of the weights, in a prompt
WIDEST_STEP = 256  # columns. Segments end at its multiples, so that they are the same at any step.
MERGED = 3  # the most weights in one launch
QUERIES = 16  # in a program of attention
WORKERS = 16  # share the parts of the cache, in turn
RUN = 256  # values of a row in a program that only moves or adds them
STATE_VALUES = 16  # value features of a recurrent state in a program

_PROGRAMS = 512  # about four for each multiprocessor of a large card
_SHORTEST_SEGMENT = 512
SPLIT_PROGRAMS = MERGED * _PROGRAMS  # the most in a launch that gives each segment its own

TABLE = Path(__file__).with_name("tuned.json")


def _most_segments(rows: int, columns: int) -> int:
    return max(min(_PROGRAMS // ceil_div(rows, PANEL), columns // _SHORTEST_SEGMENT), 1)


def batch_programs(panels: int, pairs: int) -> int:
    """Programs that share the batches of one panel of a stack. Most batches of a short step are empty."""
    return min(ceil_div(pairs, 4), ceil_div(4 * _PROGRAMS, panels))


def scoring_programs(rows: int, blocks: int) -> int:
    """Programs that share the blocks of one row's entries. Each score is one program's, so their count changes none."""
    return min(blocks, ceil_div(4 * _PROGRAMS, rows))


@dataclass(frozen=True)
class Tuned:
    step_columns: int = 64  # the most of a quantized weight that a program unpacks at a time
    plain_step_columns: int = 64  # the same for Q4_0 and Q8_0, whose unpacking leaves more registers free
    step_stages: int = 5
    prompt_batches: int = 4
    prompt_stages: int = 3
    attention_stages: int = 2

    @classmethod
    def of(cls, capability: int) -> "Tuned":
        return cls(**json.loads(TABLE.read_bytes()).get(str(capability), {}).get("settings", {}))


@dataclass(frozen=True)
class Tiles:
    capability: int  # 90 for sm_90
    tuned: Tuned

    @property
    def tensor_cores(self) -> bool:
        """Triton turns a dot product into scalar code on older cards, where large tiles spill."""
        return self.capability >= 80

    def stages(self, wanted: int) -> int:
        """How many loop steps have their loads in flight."""
        return wanted if self.tensor_cores else 1

    def step_columns(self, type_name: str, columns: int) -> int:
        """Columns that a program unpacks at a time."""
        most = self.tuned.step_columns if type_name in BLOCK_TYPES else 64
        if type_name in ("Q4_0", "Q8_0"):
            most = self.tuned.plain_step_columns
        return max(math.gcd(columns, most), 32) if self._is_fast(type_name) else 32

    def batches(self, type_name: str) -> int:
        return self.tuned.prompt_batches if self._is_fast(type_name) else 1

    def _is_fast(self, type_name: str) -> bool:
        return self.tensor_cores and type_name != "F32"

    def segment_steps(self, rows: int, columns: int, step_columns: int) -> int:
        """A row is summed in segments of this many steps, so that a short matrix still fills the card."""
        return round_up(ceil_div(columns, _most_segments(rows, columns)), WIDEST_STEP) // step_columns

    def step_keys(self, features: int, value_bytes: int) -> int:
        """Keys that attention reads at a time."""
        return max(min(16384 // (features * value_bytes), 64), 16) if self.tensor_cores else 16

    def shared_keys(self, head_size: int) -> dict[str, int]:
        """The keys that all heads read at a time, and the features of each dot product with them."""
        keys, features = (64, 64) if self.tensor_cores else (16, 32)
        return {"HEAD": head_size, "KEYS": keys, "STEP": math.gcd(head_size, features), "num_stages": self.stages(2)}

    def shared_values(self, head_size: int) -> int:
        """Features of the result in one program. Each such program works out the scores again."""
        return math.gcd(head_size, 128)

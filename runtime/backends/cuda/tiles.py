"""Tile settings. They follow from the card and the model's shapes, never from a step's rows, so they change no bit.

They are chosen from register and shared memory use in compiled kernels, and have not been timed on a card.
"""

import math
from dataclasses import dataclass

from runtime.backends.sizes import ceil_div

PANEL = 64  # weight rows in a program
TOKENS = 16  # rows of activations in every dot product, at every step width
WIDE = 4  # such products that share one unpacking of the weights, in a prompt
QUERIES = 16  # in a program of attention
WORKERS = 16  # share the parts of the cache, in turn
RUN = 256  # values of a row in a program that only moves or adds them
STATE_VALUES = 16  # value features of a recurrent state in a program

_PROGRAMS = 512  # about four for each multiprocessor of a large card
_SHORTEST_SEGMENT = 512


def most_segments(rows: int, columns: int) -> int:
    return max(min(_PROGRAMS // ceil_div(rows, PANEL), columns // _SHORTEST_SEGMENT), 1)


def batch_programs(panels: int, pairs: int) -> int:
    """Programs that share the batches of one panel of a stack. Most batches of a short step are empty."""
    return min(ceil_div(pairs, 4), ceil_div(4 * _PROGRAMS, panels))


def scoring_programs(rows: int, blocks: int) -> int:
    """Programs that share the blocks of one row's entries. Each score is one program's, so their count changes none."""
    return min(blocks, ceil_div(4 * _PROGRAMS, rows))


@dataclass(frozen=True)
class Tiles:
    capability: int  # 90 for sm_90

    @property
    def tensor_cores(self) -> bool:
        """Triton turns a dot product into scalar code on older cards, where large tiles spill."""
        return self.capability >= 80

    def stages(self, wanted: int) -> int:
        """How many loop steps have their loads in flight."""
        return wanted if self.tensor_cores else 1

    def step_columns(self, type_name: str, columns: int) -> int:
        """Columns that a program unpacks at a time."""
        return max(math.gcd(columns, 64), 32) if self.tensor_cores and type_name != "F32" else 32

    def segment_steps(self, rows: int, columns: int, step_columns: int) -> int:
        """A row is summed in segments of this many steps, so that a short matrix still fills the card."""
        return ceil_div(ceil_div(columns, step_columns), most_segments(rows, columns))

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

"""How fast RoPE turns each feature, with the file's context scaling applied."""

import math
from dataclasses import dataclass, replace

import numpy as np

from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from runtime.backends.sizes import ROW_ALIGNMENT
from runtime.models.loading import checked_tensor
from runtime.models.shape import MAX_CONTEXT, Shape, number, size

DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # per position, for each feature of a head; negative for the first of a pair
    magnitude: float
    block: int = 1  # positions are rounded down to a multiple of this
    offset: int = 0  # is then added to them

    @classmethod
    def read(
        cls, file: ModelFile, shape: Shape, base_key: str = "rope.freq_base", scaled: bool = True, divided: bool = True
    ) -> "Rope":
        """`scaled` applies the file's context scaling, and `divided` its tensor of divisors."""
        base = number(file, base_key, 10000)
        factor = number(file, "rope.scaling.factor", number(file, "rope.scale_linear", 1))
        pairs = np.arange(shape.rope_dims // 2)
        rates = base ** (-2 * pairs / shape.rope_dims) / math.tau
        if divided and DIVISORS in file.tensors:
            rates /= checked_tensor(file, DIVISORS, len(pairs)).read_floats()
        magnitude = number(file, "rope.scaling.attn_factor", 1)
        scaling = file.value(f"{file.architecture}.rope.scaling.type", str, "linear") if scaled else "none"
        if scaling == "linear":
            rates /= factor
        elif scaling == "yarn":
            trained = size(file, "rope.scaling.original_context_length", size(file, "context_length"))
            fast, slow = (
                shape.rope_dims * math.log(trained / (math.tau * frequencies)) / max(2 * math.log(base), 1e-3)
                for frequencies in (
                    number(file, "rope.scaling.yarn_beta_fast", 32),
                    number(file, "rope.scaling.yarn_beta_slow", 1),
                )
            )
            if file.value(f"{file.architecture}.rope.scaling.yarn_truncate", bool, True):
                fast, slow = math.floor(fast), math.ceil(slow)
            low, high = max(fast, 0), min(slow, shape.rope_dims - 1)
            rates += (rates / factor - rates) * ((pairs - low) / max(high - low, 1e-3)).clip(0, 1)
            magnitude *= 1 + 0.1 * math.log(factor)
            magnitude /= 1 + 0.1 * math.log(factor) * number(file, "rope.scaling.yarn_log_multiplier", 0)
        elif scaling != "none":
            raise BadInput(f"{file.path} uses the RoPE scaling {scaling!r}. Supported: none, linear, yarn.")
        frequencies = np.zeros(shape.head_size)
        frequencies[: shape.rope_dims] = np.stack([-rates, rates], 1).flatten()
        return cls(tuple(frequencies.tolist()), magnitude)

    def of_last_features(self, count: int) -> "Rope":
        """DeepSeek-V4's form, which turns the end of a head and has no magnitude. It is padded to whole vectors."""
        return Rope((0.0,) * (-count % ROW_ALIGNMENT) + self.frequencies[:count], 1)

    def disabled(self) -> "Rope":
        """For a layer that has no position encoding (NoPE)."""
        return Rope((0.0,) * len(self.frequencies), 1)

    def one_step(self) -> "Rope":
        """It turns every row as far as one position does."""
        return replace(self, magnitude=1, block=MAX_CONTEXT, offset=1)

    def backwards(self) -> "Rope":
        return replace(self, frequencies=tuple(-turn for turn in self.frequencies))

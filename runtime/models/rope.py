"""How fast RoPE turns each feature, with the file's context scaling applied."""

import math
from dataclasses import dataclass

import numpy as np

from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from runtime.models.loading import checked_tensor
from runtime.models.shape import Shape, size

DIVISORS = "rope_freqs.weight"


@dataclass(frozen=True)
class Rope:
    turns: tuple[float, ...]  # per position, for each feature of a head; negative for the first of a pair
    magnitude: float
    block: int = 1  # positions are rounded down to a multiple of this

    @classmethod
    def read(cls, file: ModelFile, shape: Shape) -> "Rope":
        def number(key: str, default: float) -> float:
            value = file.value(f"{file.architecture}.rope.{key}", float, default) or default
            if not 0 < value < math.inf:
                raise BadInput(f"{file.path}: rope.{key} is {value}, but it must be positive.")
            return value

        base, factor = number("freq_base", 10000), number("scaling.factor", number("scale_linear", 1))
        pairs = np.arange(shape.turned // 2)
        rates = base ** (-2 * pairs / shape.turned) / math.tau
        if DIVISORS in file.tensors:
            rates /= checked_tensor(file, DIVISORS, len(pairs)).read_floats()
        magnitude = number("scaling.attn_factor", 1)
        scaling = file.value(f"{file.architecture}.rope.scaling.type", str, "linear")
        if scaling == "linear":
            rates /= factor
        elif scaling == "yarn":
            trained = size(file, "rope.scaling.original_context_length", size(file, "context_length"))
            fast, slow = (
                shape.turned * math.log(trained / (math.tau * turns)) / max(2 * math.log(base), 1e-3)
                for turns in (number("scaling.yarn_beta_fast", 32), number("scaling.yarn_beta_slow", 1))
            )
            low, high = max(math.floor(fast), 0), min(math.ceil(slow), shape.turned - 1)
            rates += (rates / factor - rates) * ((pairs - low) / max(high - low, 1e-3)).clip(0, 1)
            magnitude *= 1 + 0.1 * math.log(factor)
        elif scaling != "none":
            raise BadInput(f"{file.path} uses the RoPE scaling {scaling!r}. Supported: none, linear, yarn.")
        turns = np.zeros(shape.head_size)
        turns[: shape.turned] = np.stack([-rates, rates], 1).flatten()
        return cls(tuple(turns.tolist()), magnitude)

"""How fast RoPE turns each feature, with the file's context scaling applied."""

import math
from dataclasses import dataclass, replace

import numpy as np

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.sizes import ROW_ALIGNMENT
from longdraft.runtime.models.shape import MAX_CONTEXT, Shape, checked_tensor, number, size

DIVISOR_TENSORS = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"
# For DeepSeek's RoPE, which has no magnitude.
PLAIN_MAGNITUDE = dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"), (0, 1))


def _divisors_name(file: ModelFile) -> str | None:
    """LongRoPE has two sets. The model's trained context chooses between them, so that `-c` never changes the text."""
    plain, long, short = DIVISOR_TENSORS
    if plain in file.tensors:
        return plain
    if long not in file.tensors and short not in file.tensors:
        return None
    return long if size(file, "context_length") > _original_context(file) else short


def _original_context(file: ModelFile) -> int:
    return size(file, "rope.scaling.original_context_length", size(file, "context_length"))


def _yarn_correction_range(file: ModelFile, rope_dims: int, base: float) -> tuple[float, float]:
    """The pairs between which YaRN's ramp rises. The faster ones keep their rate, and the slower ones are scaled."""
    trained = _original_context(file)

    def pair_that_turns(times: float) -> float:
        return rope_dims * math.log(trained / (math.tau * times)) / max(2 * math.log(base), 1e-3)

    low = pair_that_turns(number(file, "rope.scaling.yarn_beta_fast", 32))
    high = pair_that_turns(number(file, "rope.scaling.yarn_beta_slow", 1))
    if file.value(f"{file.architecture}.rope.scaling.yarn_truncate", bool, True):
        low, high = math.floor(low), math.ceil(high)
    return max(low, 0), min(high, rope_dims - 1)


def _yarn_attention_factor(file: ModelFile) -> float:
    """llama.cpp's converter writes two settings under this key: a factor on YaRN's magnitude, and a replacement for it.

    A replacement is never below 1.
    """
    key = f"{file.architecture}.rope.scaling.yarn_attn_factor"
    if (value := number(file, "rope.scaling.yarn_attn_factor", 1)) > 1:
        raise BadInput(
            f"{file.path} sets {key} to {value:g}, which may be the whole magnitude or a factor on YaRN's. "
            f"To run it as llama.cpp does, pass --override-kv {key}=float:1."
        )
    return value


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
        if divided and (divisors := _divisors_name(file)):
            with np.errstate(divide="ignore"):  # a header alone has zeros in place of its tensors
                rates /= checked_tensor(file, divisors, len(pairs)).read_floats()
        magnitude = number(file, "rope.scaling.attn_factor", 1)
        scaling = file.value(f"{file.architecture}.rope.scaling.type", str, "linear")
        scaling = scaling if scaled else "none"
        if scaling == "linear":
            rates /= factor
        elif scaling == "yarn":
            low, high = _yarn_correction_range(file, shape.rope_dims, base)
            interpolated = ((pairs - low) / max(high - low, 1e-3)).clip(0, 1)
            extrapolation = file.value(f"{file.architecture}.rope.scaling.yarn_ext_factor", float, -1)
            if 0 <= extrapolation != 1:
                interpolated = 1 - (1 - interpolated) * extrapolation
            rates += (rates / factor - rates) * interpolated
            magnitude *= _yarn_attention_factor(file)
            magnitude *= 1 + 0.1 * math.log(factor)
            magnitude /= 1 + 0.1 * math.log(factor) * number(file, "rope.scaling.yarn_log_multiplier", 0)
        elif scaling != "none" and not (scaling == "longrope" and factor == 1):
            raise BadInput(f"{file.path} uses the RoPE scaling {scaling!r}. Supported: none, linear, yarn, longrope.")
        frequencies = np.zeros(shape.head_size)
        frequencies[: shape.rope_dims] = np.stack([-rates, rates], 1).flatten()
        return cls(tuple(frequencies.tolist()), magnitude)

    def of_last_features(self, count: int) -> "Rope":
        """DeepSeek-V4's form, which turns the end of a head and has no magnitude. It is padded to whole vectors."""
        return Rope((0.0,) * (-count % ROW_ALIGNMENT) + self.frequencies[:count], 1)

    @classmethod
    def none(cls, head_size: int) -> "Rope":
        """For a layer that has no position encoding (NoPE)."""
        return cls((0.0,) * head_size, 1)

    def one_step(self) -> "Rope":
        """It turns every row as far as one position does."""
        return replace(self, magnitude=1, block=MAX_CONTEXT, offset=1)

    def backwards(self) -> "Rope":
        return replace(self, frequencies=tuple(-turn for turn in self.frequencies))

"""The sizes of a synthetic model."""

from dataclasses import dataclass
from typing import Any

from longdraft.gguf_loader.random_weights import TOKENS


@dataclass(frozen=True)
class Sizes:
    """The defaults are tiny, and odd where kernels allow."""

    architecture: str
    layers: int = 2
    mtp: bool = False
    vocabulary: int = len(TOKENS)
    context: int = 4096
    width: int = 96
    hidden: int = 160
    heads: int = 6
    kv_heads: int = 2
    head_size: int = 32
    rope_dims: int = 32
    rope_base: float = 5000
    experts: int = 7
    used: int = 3
    expert_hidden: int = 32
    interval: int = 2  # between a hybrid's attention layers
    key_heads: int = 2
    value_heads: int = 6
    state_size: int = 16
    # DeepSeek-V4
    q_rank: int = 32
    groups: int = 2
    group_rank: int = 48
    window: int = 24
    ratios: tuple[int, ...] = (0, 4, 128)  # the last two repeat
    index_heads: int = 12
    index_size: int = 32
    index_top: int = 5
    hashed: int = 1
    limit: float = 2
    latent_size: int = 64  # of latent attention, or of Nemotron's experts
    # Gemma 4
    per_layer_size: int = 0
    shared_kv_layers: int = 0

    def ratio(self, layer: int) -> int:
        fixed = len(self.ratios) - 2
        return 0 if layer >= self.layers else self.ratios[min(layer, fixed + (layer - fixed) % 2)]


def tiny_sizes(architecture: str, **changes: Any) -> Sizes:
    """The smallest model that has each of the architecture's kinds of layer."""
    usual: dict[str, dict[str, Any]] = {
        "qwen35": {"layers": 3, "rope_dims": 8, "mtp": True},
        "qwen35moe": {"layers": 3, "rope_dims": 8, "mtp": True},
        "qwen3next": {"layers": 3, "rope_dims": 8, "mtp": True},
        "qwen4exp": {"layers": 3, "rope_dims": 8, "mtp": True},
        "deepseek4": {"layers": 3, "rope_dims": 16, "kv_heads": 1},
        "gemma4": {"layers": 4, "per_layer_size": 32, "shared_kv_layers": 2},
        "glm4moe": {"rope_dims": 16, "mtp": True},
        "deepseek2": {"head_size": 64, "experts": 9, "groups": 3, "mtp": True},
        "minimax-m2": {"rope_dims": 16},
        "phi3": {"heads": 3, "kv_heads": 1, "rope_dims": 24},
        "lfm2moe": {"heads": 3, "kv_heads": 1},
        "nemotron_h": {"layers": 3},
        "nemotron_h_moe": {"layers": 3, "mtp": True},
    }
    return Sizes(architecture, **usual.get(architecture, {}) | changes)

"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases."""

from dataclasses import replace

from longdraft.runtime.backends.ops import RoutingRule
from longdraft.runtime.models.layers.feed_forward import Mixture
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Loader, PlacedLayer

_GLU_LIMIT = 7


class GptOss(Llama):
    options = {"halves": True, "biased": True, "output_biased": True, "has_sinks": True}
    second_norm = "post_attention_norm"
    window_period = 2
    required_keys = ("attention.sliding_window",)
    may_tie_output = False
    fixed_keys = {
        "swiglu_clamp_exp": (_GLU_LIMIT,),
        "expert_gating_func": (0, 1, 3),
        "hidden_activation": ("silu", "swigluoai"),
    }

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        mixture = replace(Mixture.read(self.file), activation="swiglu_oai", biased=True)
        return self.mixture(loader, index, mixture, RoutingRule(), [], _GLU_LIMIT)

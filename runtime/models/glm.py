"""GLM-4.5 to 4.7: a few dense layers, and then experts with sigmoid routing beside a shared one."""

from dataclasses import replace

from longdraft.runtime.backends.ops import RoutingScore
from longdraft.runtime.models.layers.attention import AttentionKind
from longdraft.runtime.models.layers.feed_forward import Mixture, gated_mlp
from longdraft.runtime.models.llama import Llama
from longdraft.runtime.models.loading import Loader, PlacedLayer
from longdraft.runtime.models.shape import size


class Glm4Moe(Llama):
    second_norm = "post_attention_norm"
    default_score: RoutingScore = "sigmoid"
    needs_routing_bias = True

    def attention_of(self, index: int) -> AttentionKind:
        """GLM-4.5-Air has no norms on q and k."""
        normed, biased = (f"blk.{index}.attn_{name}" in self.file.tensors for name in ("q_norm.weight", "q.bias"))
        return replace(super().attention_of(index), halves=True, normed=normed, biased=biased)

    def feed_forward(self, loader: Loader, index: int) -> list[PlacedLayer]:
        file, prefix = self.file, self.file.architecture
        if index < file.value(f"{prefix}.leading_dense_block_count", int, 0):
            return self.dense(loader)
        mixture = Mixture.read(file)
        rule = mixture.rule(loader, self.default_score, self.needs_routing_bias)
        sizes = self.shape.width, mixture.hidden * size(file, "expert_shared_count")
        targets, down = gated_mlp(loader, "_shexp", sizes, self.residual(loader))
        return [*self.mixture(loader, index, mixture, rule, targets), down]

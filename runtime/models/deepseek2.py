"""The `deepseek2` architecture: DeepSeek-V3 and R1, and GLM-4.7-Flash. It is GLM-4.5 with latent attention."""

from dataclasses import replace

from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.cache_types import CACHE_BLOCK, CacheType
from longdraft.runtime.backends.ops import AttentionMask, Normed, Source
from longdraft.runtime.models.glm import Glm4Moe
from longdraft.runtime.models.layers.latent_attention import LatentAttention, LatentKind, Latents, head_key_suffix
from longdraft.runtime.models.loading import Layer, Loader
from longdraft.runtime.models.rope import PLAIN_MAGNITUDE
from longdraft.runtime.models.shape import Shape, aligned_size

_GLM_FLASH = (47, 154880), (48, 154880)  # layers and tokens. Its early files lack the key that says sigmoid.


class DeepSeek2(Glm4Moe):
    second_norm = "ffn_norm"
    needs_routing_bias = False
    fixed_keys = PLAIN_MAGNITUDE

    def __init__(self, file: ModelFile, vocabulary: int | None = None) -> None:
        super().__init__(file, vocabulary)
        self._kind = LatentKind.read(file, self.shape)
        self.default_score = "sigmoid" if (self.shape.layers, self.vocabulary) in _GLM_FLASH else "softmax"

    def read_shape(self, file: ModelFile) -> Shape:
        shape = Shape.read(file, 1, head_key_suffix(file))
        return replace(shape, rope_dims=min(aligned_size(file, "rope.dimension_count"), shape.head_size))

    def cache_obstacle(self, kind: CacheType) -> str | None:
        if kind.name != "q8_0":
            return f"cannot be used with {self._name}, whose cache is compressed already and takes only q8_0"
        if kind.tail:
            return f"cannot be used with {self._name}, whose latent cache has no exact copies"
        if self._kind.cached_size % CACHE_BLOCK:
            return f"needs a latent that is a multiple of {CACHE_BLOCK}, and {self._name} has {self._kind.cached_size}"
        return None

    def mixer(self, loader: Loader, index: int, source: Normed, mask: AttentionMask | None) -> Layer:
        return LatentAttention.load(loader, self._kind, source)

    def context(self, loader: Loader, index: int, source: Source | None = None) -> list[Layer]:
        loader = loader.under(f"blk.{index}.")
        return [Latents.load(loader, self._kind, source or self.normed(loader, "attn_norm", self.residual(loader)))]

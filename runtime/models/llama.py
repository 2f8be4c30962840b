"""The `llama` architecture: Llama 1 to 3, Mistral, SmolLM2 and their kin."""

from torch import Tensor

from gguf_loader.errors import BadInput
from runtime.backends.ops import KvCache, Normed, Ops, Span
from runtime.models.layers import Attention, Buffers, FeedForward
from runtime.models.loading import Loader
from runtime.models.rope import Rope
from runtime.models.shape import Shape


class Llama:
    def __init__(self, loader: Loader) -> None:
        if loader.file.value("llama.expert_count", int, 0):
            raise BadInput(f"{loader.file.path} is a mixture of experts, which is not supported. Use a dense model.")
        self.shape = shape = Shape.read(loader.file)
        self.rope = Rope.load(loader, shape)
        self.token_embd = loader.matrix("token_embd", None, shape.width)
        self.vocabulary = self.token_embd.rows
        self.blk = [
            (Attention.load(loader, f"blk.{i}", shape), FeedForward.load(loader, f"blk.{i}", shape))
            for i in range(shape.layers)
        ]
        self.output_norm = loader.vector("output_norm", shape.width)
        self.output = loader.matrix("output", self.vocabulary, shape.width) if loader.has("output") else self.token_embd

    def body(self, ops: Ops, span: Span, tokens: Tensor, buffers: Buffers, caches: list[KvCache]) -> None:
        ops.embed(span, tokens, self.token_embd, buffers.residual)
        ops.rotation(span, self.rope.turns, self.rope.magnitude, buffers.rotation)
        for (attention, feed_forward), cache in zip(self.blk, caches, strict=True):
            attention(ops, span, buffers, cache)
            feed_forward(ops, span, buffers)

    def head(self, ops: Ops, span: Span, residual: Tensor, logits: Tensor) -> None:
        ops.linear(span, Normed(residual, self.output_norm, self.shape.eps), [(self.output, logits)])

"""The `llama` architecture: Llama 1 to 3, Mistral, SmolLM2 and their kin."""

from gguf_loader.errors import BadInput
from gguf_loader.model_file import ModelFile
from runtime.backends.ops import Weight
from runtime.models.layers import Attention, Block, FeedForward, Head
from runtime.models.loading import Loader
from runtime.models.rope import Rope
from runtime.models.shape import Shape


class Llama:
    """Each part loads on its own, so that it can go to any device."""

    def __init__(self, file: ModelFile) -> None:
        if file.value("llama.expert_count", int, 0):
            raise BadInput(f"{file.path} is a mixture of experts, which is not supported. Use a dense model.")
        self.shape = Shape.read(file)
        self.rope = Rope.read(file, self.shape)
        self.vocabulary = file.tensor("token_embd.weight", None, self.shape.width).rows

    def embedding(self, loader: Loader) -> Weight:
        return loader.matrix("token_embd", self.vocabulary, self.shape.width)

    def block(self, loader: Loader, index: int) -> Block:
        name = f"blk.{index}"
        return Block(Attention.load(loader, name, self.shape), FeedForward.load(loader, name, self.shape))

    def head(self, loader: Loader) -> Head:
        output = loader.matrix("output" if loader.has("output") else "token_embd", self.vocabulary, self.shape.width)
        return Head(loader.vector("output_norm", self.shape.width), output, self.shape.eps)

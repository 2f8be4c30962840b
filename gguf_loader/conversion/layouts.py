"""The changes of layout that several families share."""

from torch import Tensor

from longdraft.gguf_loader.conversion.family import Config


def adjacent_pairs(tensor: Tensor, config: Config) -> Tensor:
    """The checkpoint turns rows i and i + d/2 of a head together. GGUF keeps such pairs side by side."""
    return tensor.unflatten(0, (-1, 2, config["head_dim"] // 2)).transpose(1, 2).flatten(0, 2)


def plus_one(tensor: Tensor, config: Config) -> Tensor:
    """For a norm that multiplies by 1 + weight. The sum would lose most of its digits in bfloat16."""
    return tensor.float() + 1


def decay(a_log: Tensor, config: Config) -> Tensor:
    return -a_log.float().exp()


def first_half(tensor: Tensor, config: Config) -> Tensor:
    return tensor.chunk(2)[0]


def second_half(tensor: Tensor, config: Config) -> Tensor:
    return tensor.chunk(2)[1]


def squeezed(tensor: Tensor, config: Config) -> Tensor:
    """A depthwise convolution's kernel, without its axis of one input channel."""
    return tensor.squeeze(1)

"""The scale tensors that llama.cpp's converter writes beside FP8 and NVFP4 weights."""

from collections.abc import Mapping

from longdraft.gguf_loader.blocks import OTHER_QUANTIZATION, ROW_SCALED_TYPES
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.tensors import ScaledTensor, StoredTensor

_CACHE_SCALES = ".attn_k.k_scale", ".attn_v.v_scale"  # for llama.cpp's FP8 KV cache

# The layers of these architectures apply these tensors themselves, whatever the type of the weight.
_APPLIED_BY_LAYERS = {"gemma4": (".ffn_gate_inp.scale", ".ffn_down_exps.scale")}


def _scale_of(name: str, tensors: Mapping[str, StoredTensor], architecture: str) -> StoredTensor | None:
    scale_name = name.removesuffix(".weight") + ".scale"
    if scale_name.endswith(_APPLIED_BY_LAYERS.get(architecture, ())):
        return None
    return tensors.get(scale_name)


def attach_scales(tensors: Mapping[str, StoredTensor], architecture: str) -> dict[str, StoredTensor]:
    """Move each weight's scale into that weight. Drop the scales of quantized activations and of the FP8 KV cache."""
    attached = {name: tensor for name, tensor in tensors.items() if not name.endswith(_CACHE_SCALES)}
    for name, weight in tensors.items():
        if weight.type not in ROW_SCALED_TYPES or not name.endswith(".weight"):
            continue
        attached.pop(name.removesuffix(".weight") + ".input_scale", None)
        if scale := _scale_of(name, tensors, architecture):
            _check_fit(weight, scale)
            attached[name] = ScaledTensor.of(weight, attached.pop(scale.name))
    return attached


def _check_fit(weight: StoredTensor, scale: StoredTensor) -> None:
    shapes, wanted = [(1,)], "one F32 number"
    if len(weight.shape) == 3:
        shapes.append((weight.shape[0],))
        wanted += f", or one for each of its {weight.shape[0]:,} matrices"
    if scale.type != "F32" or scale.shape not in shapes:
        raise BadInput(
            f"{scale.path}: {scale.name:.80} is {scale.type} with shape {scale.shape}, "
            f"but {weight.name:.80} takes {wanted}. Convert the model again."
        )


def refuse_unused_scale(weight: StoredTensor, tensors: Mapping[str, StoredTensor], architecture: str) -> None:
    """`attach_scales` has taken every scale that can be applied."""
    if weight.name.endswith(".weight") and (scale := _scale_of(weight.name, tensors, architecture)):
        raise BadInput(
            f"{scale.path} has the tensor {scale.name:.80}, but {weight.name:.80} is {weight.type}. "
            f"A separate scale is supported only for {' and '.join(ROW_SCALED_TYPES)}. {OTHER_QUANTIZATION}"
        )

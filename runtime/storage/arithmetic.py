"""What the bits of the logits depend on, besides the model and the cache type."""

import functools
from importlib.metadata import PackageNotFoundError, version

from longdraft.runtime.planning.plan import ModelPlan

ARITHMETIC = 1  # rises with any change of a kernel that changes a result's bits
CUDA_REVISION = 3  # rises instead if only the CUDA kernels change, so that runs on the CPU keep their version
LOW_BIT_REVISION = 1  # is added for a model with any of these weight types, and rises if only their kernels change
_LOW_BIT_TYPES = "IQ1_S", "IQ1_M", "TQ1_0", "TQ2_0", "NVFP4"

# For each version, a hash of the CPU logits of each tiny family in `tests/support/pinned.py`.
# A test fails when they differ.
# If the change of bits is meant, raise ARITHMETIC and add the entry that `python -m tests.support.pinned` prints.
CPU_LOGIT_HASHES = {
    1: {
        "llama": "bdccaab7586961d6",
        "qwen2": "44afd94e353c413d",
        "qwen3": "92db41de6c81ac43",
        "qwen3moe": "6b5988ab48620122",
        "qwen35": "c0dc60603f75d1c6",
        "qwen35moe": "3bbd8977fdd903f5",
        "deepseek4": "cc02c3c2f2b3777f",
        "smollm3": "47b6f66a4d4d5ad7",
        "mistral3": "57b9642b565514d6",
        "gemma3": "d9c6d2c6ca2d9a83",
        "gemma4": "92ff685c584c4f03",
        "gpt-oss": "8e9cbcb6a62d1016",
        "glm4moe": "cd58160e8e7fcd30",
        "deepseek2": "5f039d5c223dfe04",
        "lfm2": "30654520375efab5",
        "muse-glimmer": "3c97bd25025586fc",
        "nemotron_h": "a375296463a71923",
        "nemotron_h_moe": "4fb05859b9787ee9",
        "qwen3next": "1bf804d8295e56a5",
        "qwen4exp": "e65e7d0af9b99dd0",
        "qwen2vl": "25dcaac578837ece",
        "qwen3vl": "a8e27a1c71a4e4b4",
        "qwen3vlmoe": "2dfe2efe92b7c3de",
        "lfm2moe": "251bded8b87c5709",
        "minimax-m2": "c38014714df0791b",
        "phi3": "5da78f9bb44239f0",
        "granite": "d23ac9bf268e6cae",
        "granitemoe": "46d2bfc613856100",
        "granitehybrid": "ca53bb1f2a9a6eb3",
        "low bits": "74c63dbfcb905ee5",
        "turbo": "2ff706aed4c7ea1d",
        "floats": "bd996451274afd90",
        "five bits": "0be085e1f7dd26b9",
        "four bits": "e0f237a471954013",
    },
}


def arithmetic_version(placed: ModelPlan) -> int:
    """The numbers only rise, so their sum changes whenever any does."""
    uses_cuda = any(device.backend == "cuda" for device in placed.devices)
    is_low_bit = any(tensor.type in _LOW_BIT_TYPES for tensor in placed.model.file.tensors.values())
    return ARITHMETIC + (CUDA_REVISION if uses_cuda else 0) + (LOW_BIT_REVISION if is_low_bit else 0)


def triton_version(placed: ModelPlan) -> str | None:
    """Of a plan that uses a card. Two versions of Triton add up a dot product in different orders."""
    return next((device.triton for device in placed.devices if device.triton), None)


@functools.cache
def release_number() -> str:
    """pip takes it from git when it installs longdraft."""
    try:
        return version("longdraft")
    except PackageNotFoundError:  # `.ci/gpu` runs a checkout that is not installed
        return "from a checkout"


def release() -> str:
    """Hosts that work together must agree on this."""
    return f"longdraft {release_number()} with arithmetic {ARITHMETIC}.{CUDA_REVISION}.{LOW_BIT_REVISION}"


def device_kinds(placed: ModelPlan) -> list[str]:
    """For each unit, the kind of device that it runs on."""

    def kind(unit: int) -> str:
        stage = next(stage for stage in placed.stages if unit in stage.units)
        apart = stage.host and stage.hosted & placed.model.units[unit].experts.keys()
        return " and ".join(device.kind for device in (stage.device, stage.host if apart else None) if device)

    return list(map(kind, placed.model.all_units))

"""What the bits of the logits depend on, besides the model and the cache type."""

import functools
from importlib.metadata import PackageNotFoundError, version

from longdraft.runtime.planning.plan import ModelPlan

ARITHMETIC = 2  # rises with any change of a kernel that changes a result's bits
CUDA_REVISION = 4  # rises instead if only the CUDA kernels change, so that runs on the CPU keep their version
LOW_BIT_REVISION = 1  # is added for a model with any of these weight types, and rises if only their kernels change
_LOW_BIT_TYPES = "IQ1_S", "IQ1_M", "TQ1_0", "TQ2_0", "NVFP4"

# For each version, a hash of the CPU logits of each tiny family in `tests/support/pinned.py`.
# A test fails when they differ.
# If the change of bits is meant, raise ARITHMETIC and add the entry that `python -m tests.support.pinned` prints.
CPU_LOGIT_HASHES = {
    2: {
        "llama": "cec18446567ea509",
        "qwen2": "552e5f1932fb5f63",
        "qwen3": "185c0835e498afa1",
        "qwen3moe": "f3bbeebcb2388e24",
        "qwen35": "a4677b5a5aaac2cd",
        "qwen35moe": "89cc8e6307bd7552",
        "deepseek4": "70ec16e200273247",
        "smollm3": "3b8e8a78e6e26b97",
        "mistral3": "89715afb7c4b2219",
        "gemma3": "6e99ec674ebe1119",
        "gemma4": "db90225fd7721392",
        "gpt-oss": "d0d7b93323448d84",
        "glm4moe": "924df8e343dd6aa8",
        "deepseek2": "6b3fb33f9d54e1df",
        "lfm2": "4d13d727244a4d1e",
        "muse-glimmer": "a9075ad973aeadda",
        "nemotron_h": "a37241ec4fd57d3e",
        "nemotron_h_moe": "d86d0bc6bc28bda1",
        "qwen4exp": "511ec9e3cd311755",
        "qwen2vl": "c6404b654a92ce56",
        "qwen3vl": "dce5f39927b7cfb1",
        "qwen3vlmoe": "2418fbfc72e7f5ac",
        "lfm2moe": "0bf6521e23004f88",
        "minimax-m2": "6faae27e8cef0aed",
        "phi3": "b54ed80d3b24313a",
        "granite": "034ff8e7e2c9b342",
        "granitemoe": "c6827f720701714a",
        "granitehybrid": "76fd9ec18068d9c8",
        "qwen3next": "68a9a40209184927",
        "turbo": "a8060722a0c15084",
        "low bits": "ae604336c6c4de96",
        "floats": "1c8b17fa91dfdcfe",
        "five bits": "62c1dce4e1de604f",
        "four bits": "6c51ed1286f65043",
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
    """For each unit, the kind of device that it runs on. Portable experts do not count, wherever they are."""

    def kind(unit: int) -> str:
        stage = next(stage for stage in placed.stages if unit in stage.units)
        apart = (stage.hosted - placed.portable_hosted(stage)) & placed.model.units[unit].experts.keys()
        return " and ".join(device.kind for device in (stage.device, stage.host if apart else None) if device)

    return list(map(kind, placed.model.all_units))

"""The tiny models that check a device's kernels: the whole set for `doctor`, and those that one model needs."""

from dataclasses import replace
from typing import NamedTuple

from longdraft.gguf_loader.blocks import PACKED_TYPES
from longdraft.runtime.backends.cache_types import CACHE_TYPES, CacheTypes, tail_of, with_tail
from longdraft.runtime.models.dry_run import Requirements
from longdraft.runtime.models.heads.draft_head import DraftHead
from longdraft.runtime.models.model import Model
from longdraft.runtime.models.synthetic.sizes import Sizes, tiny_sizes

FLOAT_CACHE = (CACHE_TYPES["f32"],) * 2
_HALF_CACHE = (CACHE_TYPES["f16"],) * 2
_TWO_PAGES = 300  # tokens. A card gives each page of keys to another split.

# A row holds whole blocks of any type, and a card splits the sums of the down products.
_DENSE = Sizes("llama", 1, width=256, hidden=1024, heads=8)
_EXPERTS = Sizes("qwen3moe", 1, width=256, expert_hidden=1024, heads=8, experts=3, used=2)


class Case(NamedTuple):
    sizes: Sizes
    weights: str = "F32"
    cache: CacheTypes = FLOAT_CACHE
    tokens: int = 36
    moves_experts: bool = False  # If so, it checks only that a card's experts have the CPU's bits.

    def type_of(self, matrix: str) -> str:
        """A product in float16 would round away a wrong last bit of the experts before it."""
        return "F32" if self.moves_experts and "_exps" not in matrix else self.weights


# None stands for the check of the ops that chain a draft head's guesses, which needs no model.
Cases = dict[str, Case | None]
_DRAFT_CHAIN: Cases = {"draft chain": None}


def _portable_case(type_name: str) -> Cases:
    sizes = replace(_EXPERTS, expert_hidden=256, experts=6)
    return {f"{type_name} experts against the CPU's bits": Case(sizes, type_name, moves_experts=True)}


EXPERT_CASES = {f"{name} experts": Case(_EXPERTS, name) for name in PACKED_TYPES}
EVERY_CASE: Cases = {
    "attention": Case(Sizes("qwen2", 1), tokens=_TWO_PAGES),
    "experts and recurrence": Case(Sizes("qwen35moe", rope_dims=8)),
    "compressed attention": Case(Sizes("deepseek4", 3, rope_dims=16, kv_heads=1), tokens=150),
    "latent attention": Case(Sizes("deepseek2", head_size=64, experts=9, groups=3)),
    "windows and sinks": Case(Sizes("gpt-oss"), tokens=_TWO_PAGES),
    "post-norms and GELU": Case(Sizes("gemma4")),
    "Mamba-2": Case(Sizes("nemotron_h_moe")),
    "short convolution": Case(Sizes("lfm2", 1)),
    "sparse attention and n-grams": Case(Sizes("qwen4exp", rope_dims=8)),
    **{f"{name} cache": Case(Sizes("qwen3", 1), cache=(x, x)) for name, x in CACHE_TYPES.items() if name != "f32"},
    **{f"{name} weights": Case(_DENSE, name) for name in PACKED_TYPES if name != "F32"},
    "Q4_K experts": EXPERT_CASES["Q4_K experts"],
    **_DRAFT_CHAIN,
}
CARD_CASES = _portable_case("Q4_K")  # that `doctor` adds for a card


def cases_for(model: Model, cache_types: CacheTypes) -> Cases:
    """A name says all about its case, since verdicts are kept by name."""
    layers = _DRAFT_CHAIN if isinstance(model, DraftHead) else _layer_cases(model.file.architecture)
    return layers | _cache_cases(model, cache_types) | _weight_cases(model)


def portable_cases(model: Model) -> Cases:
    """A card must pass these before it caches or streams the model's experts."""
    types = {stack.type for layer in model.portable_layers for stack in model.expert_needs[layer].stacks}
    cases = {name: case for type_name in sorted(types) for name, case in _portable_case(type_name).items()}
    if cases:  # The architecture decides the activation, its limit and the biases.
        sizes = tiny_sizes(model.file.architecture, mtp=False)
        cases[f"{sizes.architecture} experts against the CPU's bits"] = Case(sizes, "Q8_0", moves_experts=True)
    return cases


def _layer_cases(architecture: str) -> Cases:
    """Float32 shows the smallest errors. Only a float16 cache brings attention to the tensor cores."""
    sizes = tiny_sizes(architecture, mtp=False)
    return {
        f"{architecture} layers": Case(sizes),
        f"{architecture} layers with an f16 cache": Case(sizes, cache=_HALF_CACHE, tokens=_TWO_PAGES),
    }


def _cache_cases(model: Model, types: CacheTypes) -> Cases:
    caches = Requirements.of(unit.needs for unit in model.units).caches
    types = with_tail(types, min(tail_of(types), _TWO_PAGES // 2))  # some keys must lie before the exact tail
    tail = f", with an exact tail of {tail_of(types)}" if tail_of(types) else ""
    cases: Cases = {}
    for size in sorted({cache.head_size for cache in caches}):
        sizes = Sizes("qwen3", 1, heads=2, kv_heads=1, head_size=size, rope_dims=size)
        name = f"{types[0]} keys and {types[1]} values in heads of {size}{tail}"
        cases[name] = Case(sizes, cache=types, tokens=_TWO_PAGES)
    return cases


def _weight_cases(model: Model) -> Cases:
    """The other cases have F32 weights."""
    cases: Cases = {}
    for tensor in sorted(model.tensors, key=lambda tensor: tensor.name):
        if len(tensor.shape) > 1 and tensor.type != "F32":
            kind, sizes = ("experts", _EXPERTS) if "_exps" in tensor.name else ("weights", _DENSE)
            cases[f"{tensor.type} {kind}"] = Case(sizes, tensor.type)
    return cases

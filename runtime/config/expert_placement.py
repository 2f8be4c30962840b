"""Finds the layers whose experts the user keeps on the CPU."""

import re

from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.config.options import Frontend, Placing
from longdraft.runtime.models.model import Model

_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(?:gate|up|down|gate_up)_exps\.weight")


def hosted_layers(model: Model, placing: Placing, frontend: Frontend) -> frozenset[int] | None:
    """None leaves the choice to the plan. The front end spells the fields of `Placing`."""
    names = "all_experts_on_cpu", "first_experts_on_cpu", "tensors_on_cpu"
    given = [name for name in names if getattr(placing, name) != getattr(Placing, name)]
    if not given:
        return None
    first = placing.first_experts_on_cpu or 0
    layers = {index for index in model.layers_with_experts if placing.all_experts_on_cpu or index < first}
    for pattern in placing.tensors_on_cpu:
        layers |= _matched(model, pattern, frontend)
    if not model.layers_with_experts:
        frontend.note(f"{frontend.spell(given[0])} has no effect: {model.file.path.name} has no experts")
    return frozenset(layers)


def _matched(model: Model, pattern: str, frontend: Frontend) -> set[int]:
    shown = f"{frontend.spell('tensors_on_cpu')} {pattern}=CPU"
    try:
        names = set(filter(re.compile(pattern).search, model.file.tensors))
    except re.error as error:
        raise BadInput(f"{shown}: this is not a regular expression ({error}).") from error
    experts = {name: int(match[1]) for name in model.file.tensors if (match := _EXPERTS.fullmatch(name))}
    if others := names - experts.keys():
        raise BadInput(f"{shown} matches {min(others)}. Only experts can leave their layer; try exps=CPU.")
    layers = {experts[name] for name in names}
    if experts and not names:
        frontend.note(f"{shown} matches no tensor")
    elif any(layer in layers and name not in names for name, layer in experts.items()):
        frontend.note(f"{shown} also moves the other expert matrices of the layers that it matches")
    return layers

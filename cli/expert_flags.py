"""Finds the layers whose experts the flags keep on the CPU."""

import re

from cli.messages import note
from gguf_loader.errors import BadInput
from runtime.models.model import Model

_EXPERTS = re.compile(r"blk\.(\d+)\.ffn_(?:gate|up|down|gate_up)_exps\.weight")


def hosted_layers(
    model: Model, flags: tuple[str, str, str], every: bool, first: int | None, overrides: list[str] | None
) -> frozenset[int] | None:
    """`flags` names the three other arguments. None leaves the choice to the plan."""
    given = [flag for flag, value in zip(flags, (every, first is not None, overrides), strict=True) if value]
    layers = {index for index in model.layers_with_experts if every or index < (first or 0)}
    for override in (each for listed in overrides or () for each in re.split(r"(?<==CPU),", listed, flags=re.I)):
        layers |= _matched(model, flags[2], override)
    if given and not model.layers_with_experts:
        note(f"{given[0]} has no effect: {model.file.path.name} has no experts")
    return frozenset(layers) if given else None


def _matched(model: Model, flag: str, override: str) -> set[int]:
    pattern, _, place = override.partition("=")
    if place.upper() != "CPU":
        raise BadInput(f"{flag} {override}: tensors can be sent only to the CPU, as in exps=CPU. Use -ts for the rest.")
    try:
        names = set(filter(re.compile(pattern).search, model.file.tensors))
    except re.error as error:
        raise BadInput(f"{flag} {override}: this is not a regular expression ({error}).") from error
    experts = {name: int(match[1]) for name in model.file.tensors if (match := _EXPERTS.fullmatch(name))}
    if others := names - experts.keys():
        raise BadInput(f"{flag} {override} matches {min(others)}. Only experts can leave their layer; try exps=CPU.")
    layers = {experts[name] for name in names}
    if experts and not names:
        note(f"{flag} {override} matches no tensor")
    elif any(layer in layers and name not in names for name, layer in experts.items()):
        note(f"{flag} {override} also moves the other expert matrices of the layers that it matches")
    return layers

"""What the bits of the logits depend on, besides the model and the cache type."""

from runtime.execution.plan import Placed

ARITHMETIC = 1  # rises with any change of a kernel that changes a result's bits


def device_kinds(placed: Placed) -> list[str]:
    """For each unit, the kind of device that it runs on."""

    def kind(unit: int) -> str:
        stage = next(stage for stage in placed.stages if unit in stage.units)
        apart = stage.host and stage.hosted & placed.model.units[unit].experts.keys()
        return " and ".join(device.kind for device in (stage.device, stage.host if apart else None) if device)

    return list(map(kind, placed.model.all_units))

"""Carries the live rows from one rank's last stage to the next rank's first, bit for bit."""

import numpy as np
import torch

from longdraft.runtime.backends.backend import padded_rows
from longdraft.runtime.backends.host_tensor import type_name
from longdraft.runtime.engine.loaded_stage import LoadedStage
from longdraft.runtime.planning.plan import ModelPlan
from longdraft.runtime.ranks.ring import Message


def card_senders(placed: ModelPlan, ranks: int) -> list[int]:
    """The ranks whose last stage is on a card, as is the first stage of the next rank."""
    return [
        before.device.rank
        for before, after in zip(placed.stages, placed.stages[1:], strict=False)
        if after.device.rank == (before.device.rank + 1) % ranks
        and before.device.backend == after.device.backend == "cuda"
    ]


def with_activations(message: Message, stage: LoadedStage, row_count: int, from_card: bool) -> Message:
    """The message gets a copy, so the stage can begin its next step."""
    buffers = [padded_rows(buffer)[:row_count] for buffer in stage.handed_on]
    if not from_card:
        return message._replace(data=b"".join(rows.cpu().numpy().tobytes() for rows in buffers), on_card=None)
    joined = torch.cat([rows.view(torch.uint8).flatten() for rows in buffers])
    stage.backend.wait()
    return message._replace(data=b"", on_card=joined)


def take_activations(message: Message, stage: LoadedStage, row_count: int) -> None:
    start = 0
    for buffer in stage.taken:
        rows = padded_rows(buffer)[:row_count]
        end = start + rows.nbytes
        if message.on_card is None:
            numbers = np.frombuffer(memoryview(message.data)[start:end], type_name(rows.dtype))
            rows.copy_(stage.backend.from_host(numbers.reshape(rows.shape)))
        else:
            rows.copy_(message.on_card[start:end].view(rows.dtype).view(rows.shape))
        start = end

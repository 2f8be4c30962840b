"""Counts the launches of one token in real models, and the programs that find work in them. Prints lines of JSON.

    PTX_TARGET=90 python -m tests.support.cuda_counts

A program counts as working if it reaches a dot product. To find out, the launch runs in the PTX executor.
"""

import json
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_map_only

from longdraft.runtime.backends.cuda.backend import CudaBackend
from longdraft.runtime.backends.cuda.device import Card
from longdraft.runtime.engine.rows import Rows
from longdraft.runtime.models.loading import BatchKind
from tests.support import sidecars
from tests.support.cuda_stand_ins import Address, RecordingCard
from tests.support.ptx import cards
from tests.support.runs import WatchedRunner

DEPTH = 32_000
MODELS = "llama-2-7b", "qwen3.6-35b-a3b", "deepseek-v4-flash"


class HollowBackend(CudaBackend):
    """Reads no weights. All those of one type and shape share one allocation, which is never touched."""

    def __init__(self, card):
        super().__init__(card)
        self._alike = {}

    def loading(self, planned_bytes=0):
        return super().loading()

    def load(self, tensor):
        if (tensor.type, tensor.shape) not in self._alike:
            with mock.patch.object(self._loader, "fill"):
                self._alike[tensor.type, tensor.shape] = super().load(tensor)
            self._loader.discard()
        return self._alike[tensor.type, tensor.shape]


def working_programs(launch):
    arguments = tree_map_only(Address, Address.tensor, launch.arguments)
    Card().launch(launch.kernel, launch.grid, *arguments, **launch.options)
    return cards.cuda.multiplying_blocks


def counts_of(name, capability, folder):
    card = RecordingCard(capability)
    context = DEPTH + 256 if name != "llama-2-7b" else 4096
    runner = WatchedRunner(sidecars.real_model(folder, name), HollowBackend(card), context, chunk=16)
    (graph,) = card.graphs
    depth = context - 256
    tables, rows = runner.stages[0]._tables, Rows.committed(depth, [0], 1)
    tables.map_pages([rows])
    tables.send(BatchKind.FED, [rows.fields()])
    programs = {}
    for launch in graph:
        kernel = launch.kernel.__name__
        if kernel == "matmul_experts":
            chosen = launch.arguments[1].tensor()
            chosen[0] = torch.arange(chosen.shape[1])
            label = "experts, gate and up" if len(launch.arguments[2].products) == 2 else "experts, down"
        elif kernel == "attend_shared":
            ratio = launch.options["HOW"].ratio
            label = f"attention, compressed by {ratio}" if ratio > 1 else "attention, window only"
        else:
            label = {"attend": "attention"}.get(kernel)
        if label and label not in programs:
            programs[label] = working_programs(launch)
    kernels = Counter(launch.kernel.__name__ for launch in graph)
    return {"model": name, "launches": len(graph), "depth": depth, "working_programs": programs, "kernels": kernels}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, cards.executed_cards():
        for model in MODELS:
            print(json.dumps(counts_of(model, cards.TARGET, Path(temporary))))

"""Counts the launches of one token in real models, and the programs that find work in them. Prints lines of JSON.

    TRITON_INTERPRET=1 python -m tests.cuda_counts 90

A program counts as working if it reaches a dot product. To find out, its real code runs in Triton's interpreter, on the
real grid, until it does.
"""

import inspect
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import triton.language as tl  # noqa: F401, since the interpreter looks for it beside the function that it runs
from torch.utils._pytree import tree_map_only
from triton.runtime import interpreter

from runtime.backends.cuda.backend import CudaBackend
from runtime.execution.rows import Rows
from runtime.models.loading import BatchKind
from tests import sidecars
from tests.cuda_stand_ins import Address, InterpretedCard
from tests.runs import WatchedEngine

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


class _ReachedDot(Exception):
    pass


def working_programs(card, launch):
    body, working = launch.kernel.rewrite(), []

    def program(**arguments):
        try:
            body(**arguments)
        except _ReachedDot:
            working.append(True)

    program.__signature__ = inspect.signature(body)
    executor = interpreter.GridExecutor(body, launch.kernel.arg_names, launch.grid)
    executor.fn = program
    with mock.patch.object(interpreter.InterpreterBuilder, "create_dot", side_effect=_ReachedDot):
        arguments = tree_map_only(Address, Address.tensor, launch.arguments)
        card.run({launch.grid: executor}, launch.grid, arguments, launch.options)
    return len(working)


def counts_of(name, capability, folder):
    card = InterpretedCard(capability)
    context = DEPTH + 256 if name != "llama-2-7b" else 4096
    engine = WatchedEngine(sidecars.real_model(folder, name), HollowBackend(card), context, chunk=16)
    (graph,) = card.graphs
    depth = context - 256
    tables, rows = engine.stages[0]._tables, Rows.committed(depth, [0], 1)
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
            programs[label] = working_programs(card, launch)
    kernels = Counter(launch.kernel.__name__ for launch in graph)
    return {"model": name, "launches": len(graph), "depth": depth, "working_programs": programs, "kernels": kernels}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for model in MODELS:
            print(json.dumps(counts_of(model, int(sys.argv[1]), Path(temporary))))

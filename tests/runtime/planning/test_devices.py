"""Finding cards, with made-up answers from torch."""

import pytest
import torch

from longdraft.runtime.planning import cuda_probe, machines


@pytest.fixture
def opened(monkeypatch):
    """Five cards: good, old, full, good, and too new for this torch. Returns those that get opened."""
    indices = []

    def free_memory(index):
        if index not in indices:
            indices.append(index)
        if index == 2:
            raise RuntimeError("CUDA error: out of memory\nMore detail")
        return index + 100, 200

    def ones(size, device):
        if device.index == 4:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore detail")
        return torch.tensor([1])

    monkeypatch.setattr(torch, "ones", ones)
    answers = {
        "device_count": lambda: 5,
        "get_arch_list": lambda: ["sm_75", "sm_90a", "sm_120", "compute_120"],
        "get_device_capability": lambda index: {1: (7, 0), 4: (13, 0)}.get(index, (8, 6)),
        "get_device_name": lambda index: "card",
        "mem_get_info": free_memory,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(cuda_probe, "_software_obstacle", lambda: None)
    monkeypatch.setattr(cuda_probe, "driver_description", lambda: "a driver")
    monkeypatch.setattr(machines, "gpu_present", lambda: True)
    return indices


def test_cards_that_cannot_be_used_are_skipped_with_the_reason(opened):
    notes = []
    machine = machines.this_machine("auto", notes.append)
    assert [(gpu.name, gpu.free) for gpu in machine.gpus] == [("CUDA0", 100), ("CUDA3", 103)]
    assert "CUDA1 is sm_70" in notes[0] and notes[1].endswith("CUDA2 cannot be opened: CUDA error: out of memory")
    assert "CUDA4 (sm_130) cannot run torch" in notes[2]
    assert notes[2].endswith("on the device; install a build of torch that includes sm_130")


@pytest.mark.parametrize(("only", "expected"), [("cuda3,CPU", [3]), ("none", [])])
def test_cards_that_are_not_named_are_left_alone(opened, only, expected):
    machines.this_machine("auto", print, only)
    assert opened == expected

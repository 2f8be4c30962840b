"""How weights reach a card, and how rows travel between a card and experts on the CPU."""

import weakref

import gguf
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.tensors import WidenedTensor
from longdraft.runtime.planning.footprint import PROGRAM_BYTES
from tests.support import sidecars, tiny
from tests.support.allocator_model import AllocatorModel
from tests.support.backends import batch_of, make_backend
from tests.support.by_hand import Driver
from tests.support.cuda_stand_ins import RecordingCard, SeparateMailbox
from tests.support.runs import GREEDY, WatchedRunner, all_logits, drafted, generate, random_prompt

pytest.importorskip("triton")

from longdraft.runtime.backends.cuda import loading
from longdraft.runtime.backends.cuda.backend import CudaBackend


@pytest.mark.gpu
def test_weights_in_more_pieces_than_buffers_arrive_whole_and_are_reported_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_PIECE_BYTES", 1)  # one panel each
    backend, rng, reported = make_backend("cuda"), np.random.default_rng(0), []
    matrices = {name: (name, tiny.random_matrix(rng, name, 700, 256)) for name in ("Q4_K", "F16", "TQ1_0")}
    tensors = tiny.saved(tmp_path / "m.gguf", {}, matrices).tensors
    tensors["TQ1_0"] = WidenedTensor.of(tensors["TQ1_0"])
    with backend.loading():
        weights = {}
        for name, tensor in tensors.items():
            weights[name] = backend.load(tensor)
            backend.after_loads(lambda name=name: reported.append(name))
        assert reported == []
    assert reported == list(tensors)
    ids = [*range(5, 700, 64), 699]
    for name, (_, data) in matrices.items():
        out = backend.rows(16, 256)
        backend.ops.embed(batch_of(backend, 0, len(ids), ids=ids), weights[name], out)
        exact = torch.from_numpy(gguf.dequantize(data[ids], gguf.GGMLQuantizationType[name]))
        assert torch.equal(out[: len(ids)].cpu(), exact)


def test_a_file_that_is_cut_while_it_loads_is_named(tmp_path):
    tensor = tiny.stored_matrix(tmp_path, "F16", tiny.random_matrix(np.random.default_rng(0), "F16", 64, 64))
    tensor.path.write_bytes(tensor.path.read_bytes()[:-100])
    with pytest.raises(BadInput, match="F16.gguf ends within w"):
        CudaBackend(RecordingCard()).load(tensor)


class AllocationLog(TorchDispatchMode):
    """Feeds a model of torch's allocator with every allocation and release on the `meta` device."""

    def __init__(self, allocator):
        super().__init__()
        self.allocator, self.ops, self._known = allocator, 0, set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.ops += not op.is_view
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta):
            if storage._cdata not in self._known:
                self._known.add(storage._cdata)
                weakref.finalize(storage, self._release, storage._cdata, self.allocator.allocate(storage.nbytes()))
        return result

    def _release(self, key, block):
        self._known.remove(key)
        self.allocator.free(block)


class UnreadBuffer:
    def __init__(self, nbytes):
        self.host = np.empty(nbytes, np.uint8)

    def upload(self, nbytes):
        return torch.empty(nbytes, dtype=torch.uint8, device="meta")

    def wait(self):
        pass


class MetaCard(RecordingCard):
    """Its tensors have sizes but no data."""

    device, upload_buffer = torch.device("meta"), UnreadBuffer

    def __init__(self, allocator):
        super().__init__()
        self.release_cached_memory = allocator.empty_cache


@pytest.mark.parametrize(
    ("name", "layers"),
    [("llama-2-7b", 32), ("qwen3-8b", 36), ("qwen3.6-35b-a3b", 40), ("deepseek-v4-flash", 12)],
)
@pytest.mark.cuda_offline
def test_torchs_allocator_holds_little_more_than_the_tensors_during_a_load_and_after_it(
    name, layers, tmp_path, monkeypatch
):
    for kind in ("StoredTensor", "TensorView"):
        monkeypatch.setattr(f"longdraft.gguf_loader.tensors.{kind}.read_into", lambda *_: None)
    file, allocator = sidecars.real_model(tmp_path, name, layers=layers), AllocatorModel()
    with AllocationLog(allocator) as log:
        runner = WatchedRunner(file, CudaBackend(MetaCard(allocator)), 3584)
    gibibytes = sum(tensor.nbytes for tensor in file.tensors.values()) / 2**30
    after, peak = allocator.reserved - allocator.in_use, allocator.peak_reserved - allocator.in_use
    print(f"{name}: {after >> 20} MiB over at the end, {peak >> 20} at the peak; {log.ops / gibibytes:.0f} ops per GiB")
    assert runner.captures == 2 and allocator.in_use > gibibytes * 2**29
    assert after < PROGRAM_BYTES["cuda"] / 4  # the rest of that allowance is for compiled kernels
    assert peak < PROGRAM_BYTES["cuda"]


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["qwen3moe", "deepseek4"])
def test_experts_on_the_cpu_are_right_and_keep_the_promise(architecture, tmp_path):
    sizes = tiny.SMALLEST | {"width": 48, "ratios": (0, 0)}
    file, prompt = tiny.model(tmp_path, architecture, **sizes), random_prompt(3)
    split = {"backend": make_backend("cuda"), "host": make_backend("cpu"), "cache": "f32"}
    plain = generate(WatchedRunner(file, chunk=2, graphs=False, **split), prompt, GREEDY, 3)
    drafted(WatchedRunner(file, chunk=16, **split), prompt, GREEDY, plain, [(1, 1)])
    exact = all_logits(WatchedRunner(file, make_backend("reference"), cache="f32"), prompt + plain.tokens[:-1])
    torch.testing.assert_close(plain.logits, exact[-3:], rtol=0, atol=3e-4)


def test_a_layer_with_experts_on_the_cpu_makes_one_pinned_copy_each_way(tmp_path, monkeypatch):
    file = tiny.model(tmp_path, "deepseek4", layers=3)
    driver = Driver(WatchedRunner(file, CudaBackend(RecordingCard()), host=make_backend("cpu")))
    copies = []

    def noted(direction):
        def copy(mailbox, *bounds):
            rows = mailbox.tensor[slice(*bounds or [None])]
            assert rows.is_contiguous()  # a strided copy between devices would allocate
            copies.append((direction, len(rows)))

        return copy

    class NoOtherCopies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert op.is_view or op.overloadpacket in (torch.ops.aten.empty, torch.ops.aten.set_), op
            return op(*args, **(kwargs or {}))

    monkeypatch.setattr(SeparateMailbox, "send", noted("up"))
    monkeypatch.setattr(SeparateMailbox, "receive", noted("down"))
    monkeypatch.setattr(WatchedRunner, "_collect", lambda *_: [])
    with NoOtherCopies():
        driver.verify([5] * 4, 1)
    assert copies[3:] == [("down", 1 + 4), ("up", 4)] * 3  # the first three are the page table and the batch tables

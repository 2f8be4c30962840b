"""F8_E4M3 in GGUF files, and FP8 checkpoints, against the same weights multiplied out."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from longdraft.gguf_loader import fp8
from longdraft.gguf_loader.blocks import FP8
from longdraft.gguf_loader.errors import BadInput
from longdraft.gguf_loader.model_file import ModelFile
from longdraft.runtime.backends.ops import Experts, Plain, Routing
from longdraft.runtime.models.model import Model
from longdraft.runtime.planning.footprint import weight_bytes
from tests.runtime.backends.test_weights import product, relative_error
from tests.support import checkpoints, fp8_models, tiny
from tests.support.backends import QUICK_KERNELS, batch_of, make_backend, rows_of, same_bits
from tests.support.fp8_models import LAYOUTS, compressed_tensors, load_tensors, quantize_checkpoint, save_tensors
from tests.support.runs import WatchedRunner, all_logits, random_prompt

CODES = np.arange(256, dtype=np.uint8)
FINITE_CODES = CODES[CODES & 0x7F != 0x7F]

every_kernel = pytest.mark.parametrize("kernels", ["reference", *QUICK_KERNELS])


@pytest.fixture(scope="module", autouse=True)
def one_torch_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def torch_values(codes):
    return torch.from_numpy(codes).view(torch.float8_e4m3fn).float()


def stored(path, codes, scales):
    tensors = {"w.weight": (FP8, codes), "w.scale": ("F32", np.array(scales, np.float32))}
    return tiny.saved(path, {}, tensors).tensors["w.weight"]


def test_codes_mean_what_they_mean_to_torch():
    np.testing.assert_equal(fp8.decode(CODES), torch_values(CODES).numpy())
    np.testing.assert_equal(fp8.encode(fp8.decode(FINITE_CODES) * 1.02), FINITE_CODES)


@every_kernel
def test_every_code_keeps_its_value_and_a_nan_reaches_only_its_own_output(kernels, tmp_path):
    backend, codes = make_backend(kernels), np.stack([np.roll(FINITE_CODES, row) for row in range(70)])
    codes[3, 200], codes[66, 1] = 0x7F, 0xFF
    weight, exact = backend.load(stored(tmp_path / "w.gguf", codes, [0.37])), torch_values(codes) * 0.37
    ids, out = [0, 1, 2, 69, 3, 66], backend.rows(16, 254)
    backend.ops.embed(batch_of(backend, 0, len(ids), ids=ids), weight, out)
    assert torch.equal(out[:4].cpu(), exact[ids[:4]])
    assert out[4, 200].isnan() and out[5, 1].isnan()
    picked = product(backend, weight, torch.eye(254)[:4])
    torch.testing.assert_close(picked, torch.eye(254)[:4] @ exact.T, rtol=0, atol=0, equal_nan=True)
    assert picked.isnan().all(0).nonzero().flatten().tolist() == [3, 66]


@pytest.mark.parametrize("kernels", QUICK_KERNELS)
def test_each_expert_has_its_own_scale_and_the_same_bits_at_every_width(kernels, tmp_path):
    rng, width, hidden = np.random.default_rng(0), 1056, 21  # a card splits the sums of gate and up
    stacks = []
    for index, (rows, columns) in enumerate([(hidden, width), (hidden, width), (width, hidden)]):
        codes = rng.choice(FINITE_CODES, (3, rows, columns))
        stacks.append(stored(tmp_path / f"{index}.gguf", codes, rng.permutation([1e-4, 3e-4, 7e-4])))
    x = torch.from_numpy(rng.normal(0, 1, (17, width))).float()

    def mixed(backend, live, step_width):
        routing = Routing(backend.rows(step_width, 2).view(torch.int32), rows_of(backend, x[:live, :2], step_width))
        routing.experts[:live] = (torch.arange(live)[:, None] + torch.arange(2)) % 3
        source, out = Plain(rows_of(backend, x[:live], step_width)), backend.rows(step_width, width)
        experts = Experts(*map(backend.load, stacks))
        backend.ops.experts(batch_of(backend, 0, live, step_width), source, routing, experts, out, False)
        return out[:live].cpu()

    wide = mixed(make_backend(kernels, threads=3), 17, 32)
    assert relative_error(wide, mixed(make_backend("reference"), 17, 32)) < 2e-3
    assert same_bits(mixed(make_backend(kernels, threads=1), 2, 16), wide[:2])


def test_a_view_of_some_rows_keeps_their_scales(tmp_path):
    codes, scales = np.random.default_rng(0).choice(FINITE_CODES, (3, 4, 5)), np.float32([2, 3, 5])
    stack, exact = stored(tmp_path / "w.gguf", codes, scales), torch_values(codes).numpy() * scales[:, None, None]
    np.testing.assert_equal(stack.read_floats(), exact)
    np.testing.assert_equal(stack.picked(4, range(2, 4)).stacked(3).read_floats(), exact[:, 2:])
    np.testing.assert_equal(stack.split([5, 7])[1].read_floats(), exact.reshape(12, 5)[5:])
    np.testing.assert_equal(stored(tmp_path / "one.gguf", codes, [3]).read_floats(), torch_values(codes).numpy() * 3)


@pytest.mark.parametrize("name", ["cpu", "cuda-idle"])
def test_the_plan_counts_the_bytes_that_are_allocated(name, tmp_path):
    backend, tensor = make_backend(name), stored(tmp_path / "w.gguf", np.zeros((3, 70, 1000), np.uint8), [2])
    planes = {part.data_ptr(): part.nbytes for part in backend.load(tensor).data if part.ndim > 1}
    assert sum(planes.values()) == weight_bytes(tensor, backend.name)


def logits_of(file, backend="reference", length=20):
    return all_logits(WatchedRunner(file, make_backend(backend), cache="f32"), random_prompt(length))


@pytest.mark.parametrize(
    ("architecture", "backend"),
    [("qwen35moe", "cpu"), *((name, "reference") for name in ("qwen35moe", "gemma4", "deepseek2", "nemotron_h_moe"))],
)
def test_a_model_agrees_with_its_weights_multiplied_out(architecture, backend, tmp_path):
    file, twin = fp8_models.write_hybrid_gguf(tmp_path, architecture)
    assert any(tensor.type == FP8 and name.endswith("down_exps.weight") for name, tensor in file.tensors.items())
    torch.testing.assert_close(logits_of(file, backend), logits_of(twin), rtol=0, atol=3e-4)


def llama_with(path, changes):
    metadata, tensors = tiny.llama_parts(types=(FP8, "F16"))
    assert (tensors["blk.0.attn_k.weight"][0], tensors["blk.0.attn_q.weight"][0]) == (FP8, "F16")
    return tiny.saved(path, metadata, tensors | changes)


def test_the_scales_of_an_fp8_cache_are_dropped_and_a_weights_scale_is_part_of_the_identity(tmp_path):
    two = "F32", np.float32([2])
    plain = llama_with(tmp_path / "plain.gguf", {})
    cached = llama_with(tmp_path / "cached.gguf", {"blk.0.attn_k.k_scale": two, "blk.0.attn_v.v_scale": two})
    assert torch.equal(logits_of(cached), logits_of(plain))
    scaled = [llama_with(tmp_path / f"{x}.gguf", {"blk.0.attn_k.scale": ("F32", np.float32([x]))}) for x in (2, 3)]
    assert len({file.identity for file in (plain, *scaled)}) == 3


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("attn_k.scale", ("F32", np.ones(48, np.float32)), r"shape \(48,\), but blk.0.attn_k.weight takes one F32"),
        ("attn_k.scale", ("I32", np.ones(1, np.int32)), "attn_k.scale is I32"),
        ("attn_q.scale", ("F32", np.ones(1, np.float32)), "attn_q.weight is F16. A separate scale"),
        ("attn_z.scale", ("F32", np.ones(1, np.float32)), "it has the tensor blk.0.attn_z.scale"),
    ],
)
def test_a_scale_that_cannot_be_applied_is_refused(name, tensor, message, tmp_path):
    with pytest.raises(BadInput, match=message):
        Model.read(llama_with(tmp_path / "m.gguf", {f"blk.0.{name}": tensor}))


def test_a_stack_needs_a_scale_for_each_expert(tmp_path):
    with pytest.raises(BadInput, match="one for each of its 3 matrices"):
        stored(tmp_path / "w.gguf", np.zeros((3, 4, 5), np.uint8), [1, 2])


@pytest.fixture(scope="module")
def convert():
    pytest.importorskip("transformers")
    from longdraft.gguf_loader.conversion import convert

    return convert


@pytest.fixture(scope="module")
def float_hybrids(convert, tmp_path_factory):
    folders = {experts: tmp_path_factory.mktemp(experts) for experts in ("separate", "stacked")}
    for experts, folder in folders.items():
        fp8_models.write_float_hybrid(folder, stacked=experts == "stacked")
    return folders


@pytest.fixture
def folder(float_hybrids, tmp_path):
    """A checkpoint in Qwen's layout, to be changed."""
    quantize_checkpoint(shutil.copytree(float_hybrids["separate"], tmp_path / "model"), LAYOUTS["qwen"])
    return tmp_path / "model"


def assert_converts_as_its_twin(convert, folder, twin, type_name="F32"):
    notes = {folder: [], twin: []}
    for each, own_notes in notes.items():
        convert.read_config(each)
        convert.convert(each, each / "m.gguf", type_name, own_notes.append)
    assert (folder / "m.gguf").read_bytes() == (twin / "m.gguf").read_bytes()
    assert (len(notes[folder]), notes[twin]) == (1, [])


@pytest.mark.parametrize(
    ("layout", "experts"),
    [*((name, "separate") for name in LAYOUTS), *((name, "stacked") for name in ("qwen", "channel", "modelopt"))],
)
def test_a_checkpoint_converts_as_its_weights_multiplied_out(convert, float_hybrids, layout, experts, tmp_path):
    folder = shutil.copytree(float_hybrids[experts], tmp_path / "model")
    assert_converts_as_its_twin(convert, folder, quantize_checkpoint(folder, LAYOUTS[layout]))
    assert "blk.3.nextn.eh_proj.weight" in ModelFile.open(folder / "m.gguf").tensors
    head = [x.dtype for key, x in load_tensors(folder).items() if key.startswith("mtp.layers.0.mlp.experts.")]
    assert torch.float8_e4m3fn in head


@pytest.mark.parametrize(("family", "type_name"), [("deepseek3", "Q8_0"), ("llama", "Q4_0"), ("gemma4-moe", "F16")])
def test_other_families_convert_as_their_weights_multiplied_out(convert, family, type_name, tmp_path):
    checkpoints.write_checkpoint(family, folder := tmp_path / "model")
    assert_converts_as_its_twin(convert, folder, quantize_checkpoint(folder, LAYOUTS["deepseek"]), type_name)


def test_a_matrix_is_read_in_runs_of_rows_that_may_cut_its_blocks(convert, folder, monkeypatch):
    from longdraft.gguf_loader.conversion import plan, shards

    rows, read = [], shards.Stored.read

    def watched(tensor, *index):
        piece = read(tensor, *index)
        if tensor.key.endswith("q_proj.weight"):
            rows.append(len(piece))
        return piece

    monkeypatch.setattr(plan, "_READ_VALUES", 64 * 17)
    monkeypatch.setattr(shards.Stored, "read", watched)
    assert_converts_as_its_twin(convert, folder, folder.with_name("model-twin"))
    assert max(rows) == 17


Q = "model.language_model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("weight_scale_inv", lambda x: None, "q_proj.weight as F8_E4M3, but there is no scale"),
        ("weight_scale_inv", lambda x: x.T, r"has shape \(2, 11\), .* each block of 24 x 40"),
        ("weight_scale_inv", lambda x: x.int(), "weight_scale_inv as I32"),
        ("weight_scale_inv", lambda x: x / 0, "holds NaN or infinity"),
        ("weight_scale", lambda _: torch.ones(1), "two scales"),
        ("weight", lambda x: None, "but no weight for it"),
        ("weight", lambda x: x.bfloat16(), "but its weight is BF16"),
        ("weight", lambda x: x.float().to(torch.float8_e5m2), "but its weight is F8_E5M2"),
        ("weight", lambda x: x.view(torch.uint8).index_fill(0, torch.tensor(9), 0xFF).view(x.dtype), "holds NaN"),
    ],
)
def test_a_checkpoints_wrong_scale_or_weight_is_named(convert, folder, key, change, message):
    tensors = load_tensors(folder)
    tensors[f"{Q}.{key}"] = change(tensors.get(f"{Q}.{key}"))
    save_tensors(folder, {name: x for name, x in tensors.items() if x is not None})
    with pytest.raises(BadInput, match=message):
        convert.convert(folder, folder / "m.gguf", "Q8_0")


def test_a_block_size_is_never_guessed(convert, float_hybrids, tmp_path):
    folder = shutil.copytree(float_hybrids["separate"], tmp_path / "model")
    quantize_checkpoint(folder, replace(LAYOUTS["qwen"], settings={"quant_method": "fp8"}))
    with pytest.raises(BadInput, match=r"one scale, or one for each row\."):
        convert.convert(folder, folder / "m.gguf", "Q8_0")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "gptq"}, "quant_method = 'gptq'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "quant_algo = 'NVFP4'"),
        (compressed_tensors() | {"format": "pack-quantized"}, "format = 'pack-quantized'"),
        (compressed_tensors(type="int"), "type = 'int'"),
        (compressed_tensors(num_bits=4), "num_bits = 4"),
        (compressed_tensors(strategy="group"), "strategy = 'group'"),
    ],
)
def test_another_quantization_is_refused_without_the_weights(convert, float_hybrids, settings, message, tmp_path):
    shutil.copy(float_hybrids["separate"] / "config.json", tmp_path)
    fp8_models.set_quantization(tmp_path, settings)
    with pytest.raises(BadInput, match=message):
        convert.read_config(tmp_path)

"""The PTX executor itself: textbook kernels are right and clean, and each planted fault is found."""

import re

import numpy as np
import pytest
import torch

from longdraft.runtime.backends.ops import Plain
from tests.support import tiny
from tests.support.backends import HAS_CARD, batch_of, make_backend, rows_of
from tests.support.ptx.launch import CardFault

pytest.importorskip("triton")

from tests.support.ptx import cards
from tests.support.ptx import sample_kernels as kernels

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(HAS_CARD, reason="a card runs the kernels in the executor's place")]


@pytest.fixture(autouse=True)
def on_sm_90(card_for_gpu_tests):
    """Only the newer cards have every instruction that a fault is planted in."""
    from longdraft.runtime.backends.cuda.launcher import use_synchronous_mma

    use_synchronous_mma()
    torch.manual_seed(0)
    with cards.cuda.device(cards.card_index(90)):
        yield


def planting(pattern, instead="", count=0):
    def edit(ptx):
        return re.sub(pattern, instead, ptx, count=count)

    cards.driver.edit = edit


def run_add(extra=0, **options):
    x, y, out = (torch.randn(1000) for _ in range(3))
    kernels.add[(4,)](x, y, out, 1000 + extra, SIZE=256, **options)
    assert torch.equal(out, x + y)


def run_dependent_add():
    run_add(WAITS=True, launch_pdl=True)


def run_softmax():
    x, out = torch.randn(2, 5, 781)
    kernels.softmax[(5,)](x, out, 781, SIZE=1024)
    torch.testing.assert_close(out, x.softmax(1), rtol=1e-5, atol=0)


def run_functions():
    x, out = torch.randn(256) * 10 ** torch.linspace(-6, 6, 256), torch.zeros(5, 256)
    kernels.functions[(1,)](x, out)
    torch.testing.assert_close(out[:2], torch.stack([x.sin(), x.abs().log()]), rtol=1e-6, atol=1e-7)
    sums = x.int().div(7, rounding_mode="trunc").cumsum(0)
    assert torch.equal(out[2:], torch.stack([x.sort()[0], x.bfloat16().float(), sums.float()]))


def run_product():
    a, b, out = torch.randn(128, 256).half(), torch.randn(256, 128).half(), torch.zeros(128, 128)
    kernels.product[(2, 2)](a, b, out, 256, 128, TILE=64, num_stages=3)
    torch.testing.assert_close(out, a.float() @ b.float(), rtol=0, atol=2e-4)


def run_split_sum(order="acq_rel"):
    x, out = torch.randn(2, 128), torch.zeros(128)
    kernels.split_sum[(2,)](x, torch.zeros(256), torch.zeros(1, dtype=torch.int32), out, ORDER=order)
    assert torch.equal(out, x.sum(0))


def run_reversal():
    kernels.reverse_in_place[(1,)](x := torch.arange(128.0))
    assert torch.equal(x, torch.arange(128.0).flip(0))


def run_count():
    kernels.count_reversed[(1,)](counts := torch.full((128,), 9, dtype=torch.int32))
    assert counts.unique().tolist() == [1]


def run_quotient(divisor=-7):
    x, out = torch.arange(-16, 16, dtype=torch.int32) * 5, torch.zeros(32, dtype=torch.int32)
    kernels.quotient[(1,)](x, torch.full_like(x, divisor), out)
    assert torch.equal(out, x.div(divisor, rounding_mode="trunc"))


@pytest.mark.parametrize(
    "run",
    [
        run_add,
        run_dependent_add,
        run_softmax,
        run_functions,
        run_product,
        run_split_sum,
        run_reversal,
        run_count,
        run_quotient,
    ],
)
def test_a_textbook_kernel_is_right_and_clean(run):
    run()


def assert_same_numbers(got, exact):
    assert torch.equal(got.isnan(), exact.isnan())
    assert torch.equal(*(x.nan_to_num(0, torch.inf, -torch.inf).view(torch.uint8) for x in (got, exact)))


def test_float16_converts_and_rounds_as_in_ieee_754():
    halves = torch.arange(1 << 16).to(torch.uint16).view(torch.float16)
    ties = (halves.float() + halves.roll(1).float()) / 2
    for x in (halves, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), halves.float() * 3):
        exact = x.float() if x is halves else x.half()
        kernels.convert[(64,)](x, got := torch.empty_like(exact))
        assert_same_numbers(got, exact)


def test_a_float16_multiply_add_rounds_once():
    a, b, c = np.random.default_rng(0).integers(1 << 16, size=(3, 1 << 18), dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        exact = (a.astype(np.float64) * b + c).astype(np.float16)  # numpy rounds a float64 to float16 directly
        assert ((a.astype(np.float32) * b + c).astype(np.float16) != exact)[np.isfinite(exact)].any()
    kernels.multiply_add_pairs[(256,)](*map(torch.from_numpy, (a, b, c)), got := torch.empty(len(a), dtype=torch.half))
    assert_same_numbers(got, torch.from_numpy(exact))


BARRIER = r"bar\.sync\s+0;"


@pytest.mark.parametrize(
    ("run", "edit", "fault"),
    [
        (lambda: run_add(1), (), "out of bounds in add, block 3 .* at sample_kernels.py:\\d+, `.*ld.global"),
        (lambda: run_split_sum("relaxed"), (), "a race between blocks"),
        (lambda: run_quotient(0), (), "a division by zero"),
        (run_softmax, (BARRIER,), "shared memory"),
        (run_softmax, (r".*st\.shared.*",), "a read of unwritten shared memory"),
        (run_add, (r"ret;", "setp.lt.u32 %q, %tid.x, 32; @%q bar.sync 0; ret;"), "not all threads reach"),
        (run_reversal, (BARRIER,), "a race between warps in global memory"),
        (run_count, (BARRIER,), "a race between warps in global memory"),
        (run_product, (r"(cp\.async\.c\w\.shared\.global (\[.*?\]).*?;)", r"\1 st.shared.b32 \2, 1;"), "a store over"),
        (run_split_sum, (r"ld\.global", "ld.global.nc"), "a read-only load of memory that the kernel writes"),
        (run_product, (r"(st\.global\S+ \[ \S+ \+) 0", r"\1 2"), "a misaligned access"),
        (run_product, (r"cp\.async\.wait_group.*",), "a copy that is still in flight"),
        (run_softmax, (rf"(?s)(.*){BARRIER}", r"\1"), "a race in shared memory"),  # without the last barrier
        (run_dependent_add, (r"griddepcontrol\.wait.*",), "before griddepcontrol.wait"),
    ],
)
def test_a_planted_fault_is_found(run, edit, fault):
    if edit:
        planting(*edit)
    with pytest.raises(CardFault, match=fault):
        run()


def test_an_unknown_instruction_is_refused():
    planting(r"add(\.rn)?\.f32", "add.rz.f32")
    with pytest.raises(NotImplementedError, match="lacks the instruction add.rz.f32"):
        run_add()


@pytest.mark.parametrize(
    ("edit", "fault"),
    [
        ((r"acq_rel", "relaxed"), "a race between blocks"),
        ((r"(?s)(st\.global(?:(?!st\.global).)*?atom\.global)", lambda found: re.sub(BARRIER, "", found[1])), "a race"),
        ((r"griddepcontrol\.wait.*",), "before griddepcontrol.wait"),
    ],
    ids=["a relaxed counter", "no barrier before the counter", "no wait for the kernel before"],
)
def test_a_fault_that_leaves_the_values_of_our_split_k_product_right_is_found(edit, fault, tmp_path):
    from longdraft.runtime.backends.cuda.backend import Card, CudaBackend

    backend, rng = CudaBackend(Card(cards.card_index(90))), np.random.default_rng(0)
    weight = backend.load(tiny.stored_matrix(tmp_path, "Q4_0", tiny.random_matrix(rng, "Q4_0", 64, 2048)))
    x = rows_of(backend, rng.standard_normal((16, 2048)))
    planting(*edit)
    with pytest.raises(CardFault, match=fault):
        backend.ops.linear(batch_of(backend, 0, 16), Plain(x), [(weight, backend.rows(16, 64))])


def test_a_graph_replays_its_launches_and_fails_once_a_tensor_is_freed():
    tensors = [torch.ones(256), torch.zeros(256)]
    replay = make_backend("cuda").capture(lambda: kernels.add[(1,)](*tensors, tensors[1], 256, SIZE=256))
    assert tensors[1].unique().tolist() == [1]  # the step runs once before its capture, and not during it
    replay()
    assert tensors[1].unique().tolist() == [2]
    tensors.pop(0)
    with pytest.raises(CardFault, match="a graph passes a freed tensor to add"):
        replay()


def test_a_wait_during_a_capture_is_found():
    backend = make_backend("cuda")
    with pytest.raises(CardFault, match="the host waited for the card during a capture"):
        backend.capture(backend.wait)


def test_pinned_memory_that_changes_before_the_next_wait_is_found():
    backend = make_backend("cuda")
    mailbox = backend.mailbox(4)
    mailbox.send()
    run_add()
    mailbox.host[0] = 1
    with pytest.raises(CardFault, match="pinned memory changed"):
        backend.wait()

"""Holds the counts of `cuda_report`: with the installed Triton, and in the slow tests with every other one."""

import itertools
import json
import os
import re
import subprocess
import sys
from collections import defaultdict

import pytest

from longdraft.gguf_loader.blocks import BLOCK_TYPES
from tests.support import machine_code, tritons
from tests.support.machine_code import SHARED_KIB
from tests.support.paths import ROOT

pytest.importorskip("triton")
pytestmark = pytest.mark.cuda_offline

H100_SMS = 132
MAIN_TYPES = {"Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4"}
INTEGER_MMAS = {f"mma.sync.aligned.m16n8k{depth}.row.col.s32.s8.s8.s32" for depth in (16, 32)}
NEEDS_AN_OLD_CARD = {"matmul_integer", "embed_panels"}  # or, for the first, a model with a grouped product


def report_with(environment, *arguments):
    environment = {name: value for name, value in environment.items() if not name.startswith("DISABLE_MMA")}
    command = [sys.executable, "-m", "tests.support.cuda_report", *map(str, arguments)]
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.fixture(params=["installed", *(pytest.param(each, marks=pytest.mark.slow) for each in tritons.OTHERS)])
def report(request):
    environment = os.environ if request.param == "installed" else tritons.environment_with(request.param)
    return lambda *arguments: report_with(environment, *arguments)


def assert_sound(kernels, target):
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_KIB[target] * 1024, kernel
        assert kernel["stack"] <= 32 or (target < 80 and kernel["name"] != "matmul"), kernel  # sin and cos take 32
        assert kernel["writes_to_pending_operands"] == 0, f"{kernel['name']} overwrites operands of a pending wgmma"
        assert kernel["starts_early"] == (target >= 90), kernel
        assert kernel["accesses_before_the_wait"] == 0, kernel
    used = {instruction for kernel in kernels for instruction in kernel["instructions"]}
    assert used - INTEGER_MMAS == ({"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"} if target >= 80 else set())
    assert target >= 80 or not used


def assert_one_order_of_addition(products):
    widths = defaultdict(set)
    for product in products:
        widths[product["type"]].update(product["k_widths"])
    assert all(len(each) == 1 for each in widths.values()), widths


def assert_mixed_launches_add_up_each_type_as_it_is_alone(kernels):
    widths, mixed = defaultdict(set), []
    for kernel in (each for each in kernels if each["name"].startswith("matmul")):
        types = [(kind["name"], kind["step"]) for kind in kernel["types"] if kind["tensor_cores"]]
        k_widths = [width for width in kernel["k_widths"] if width]
        if len(types) > 1:
            mixed.append((types, k_widths))
        elif k_widths:
            widths[types[0]].update(k_widths)
    assert mixed and all(len(each) == 1 for each in widths.values()), widths
    for types, k_widths in mixed:
        # Each type has one dot. On sm_8x, Triton may cut it into dots of 16 columns, which it runs in their order.
        options = [([*widths[name, step]], [*widths[name, step]] * (step // 16)) for name, step in types]
        assert k_widths in [list(itertools.chain(*choice)) for choice in itertools.product(*options)], (types, k_widths)


@pytest.mark.parametrize(
    ("target", "flags"),
    [
        (90, []),
        *(
            pytest.param(n, ["--every-type", "--reference-line", "--families"], marks=pytest.mark.slow)
            for n in SHARED_KIB
        ),
    ],
)
def test_every_kernel_compiles_and_fits(report, target, flags):
    kernels = report(target, *flags, "--only", "kernels")
    source = "".join(path.read_text() for path in ROOT.glob("runtime/backends/cuda/*.py"))
    launched = set(re.findall(r"launch\(\s*(?:\w+\.)?(\w+),", source)) - {"kernel", "self"}
    assert {kernel["name"] for kernel in kernels} | NEEDS_AN_OLD_CARD == launched
    assert target >= 80 or {kernel["name"] for kernel in kernels} == launched
    assert_sound(kernels, target)

    if target >= 80:
        assert_mixed_launches_add_up_each_type_as_it_is_alone(kernels)

    # The decoding and the prefill form of each attention must add up their dot products alike.
    forms = defaultdict(list)
    for kernel in kernels:
        if kernel["name"].startswith("attend") and kernel["name"] != "attend_candidates":  # which has one form
            forms[kernel["constants"]["HOW"]].append(kernel["k_widths"])
    assert sum(len(each) > 1 for each in forms.values()) >= 4
    assert all(each.count(each[0]) == len(each) for each in forms.values()), forms


@pytest.mark.parametrize(
    ("target", "flags"), [(89, []), (90, []), pytest.param(90, ["--every-type"], marks=pytest.mark.slow)]
)
def test_a_decoding_steps_product_is_short_and_never_spills(report, target, flags):
    products = report(target, *flags, "--only", "products")
    assert {product["type"] for product in products} >= MAIN_TYPES
    assert_sound(products, target)
    assert_one_order_of_addition(products)
    dense = {product["type"]: product for product in products if product["name"] == "matmul"}
    for product in (each for each in products if each["integer_rows"]):
        (loop,) = product["loops"]
        assert (product["stack"], loop["spills"], loop["barriers"]) == (0, 0, 0), product
        if product["name"] == "matmul_experts":
            assert loop["per_weight"] <= dense[product["type"]]["loops"][0]["per_weight"], product
    for product in (each for each in products if not (each["name"].endswith("prefill") or each["integer_rows"])):
        assert product["loops"], product
        for loop in product["loops"]:
            assert (loop["blocking_loads"], loop["spills"]) == (0, 0), product
            assert loop["prefetches"] >= 4 and loop["barriers"] <= 3, product
            # About 5.3 instructions for each weight would just keep up with an H100's memory in Q4_0.
            assert loop["per_weight"] <= {"Q4_0": 4.4, "Q4_K": 6.2}.get(product["type"], 12), product
    for product in (each for each in products if each["name"] == "matmul_prefill" and each["type"] in MAIN_TYPES):
        (loop,) = product["loops"]
        assert loop["spills"] == 0 and loop["per_weight"] <= {"Q4_K": 8.8}.get(product["type"], 11), product


def test_fp8s_loops_are_short_and_never_spill(report):
    products = report(90, "--only", "products", "--types", "F8_E4M3")
    assert len(products) == 6
    assert_sound(products, 90)
    assert_one_order_of_addition(products)
    for product in products:
        (loop,) = product["loops"]
        assert (loop["spills"], loop["blocking_loads"]) == (0, 0), product
        assert loop["per_weight"] <= (6.6 if product["name"] == "matmul_prefill" else 4.4), product


@pytest.mark.parametrize("flags", [["--types", "Q4_0", "Q4_K"], pytest.param(["--every-type"], marks=pytest.mark.slow)])
def test_cards_without_tensor_cores_multiply_quantized_weights_with_dp4a_and_never_spill(report, flags):
    products = report(75, "--only", "products", *flags)
    assert_sound(products, 75)
    for product in (each for each in products if each["type"] in BLOCK_TYPES):
        limits = {4: [3.6, 5.5], 8: [7.5]}[product["integer_rows"]]  # A decoding step has a loop for one token too.
        assert product["stack"] == 0, product
        assert all(loop["per_weight"] <= most for loop, most in zip(product["loops"], limits, strict=True)), product


def test_sm_100_gets_the_same_instructions_as_other_cards(report):
    products = report(100, "--only", "products", "--types", "Q4_K")
    assert_sound(products, 100)
    assert_one_order_of_addition(products)


@pytest.mark.slow
def test_the_oldest_triton_would_overwrite_pending_operands_if_it_could_use_wgmma():
    products = report_with(
        tritons.environment_with(tritons.ACCEPTED[0]), 90, "--only", "products", "--types", "Q4_0", "--allow-wgmma"
    )
    assert products[0]["writes_to_pending_operands"] > 0
    with pytest.raises(AssertionError, match="overwrites operands"):
        assert_sound(products[:1], 90)


def test_a_token_takes_few_launches_and_fills_an_h100(report):
    models = {line["model"]: line for line in report(90, "--only", "models")}
    qwen, deepseek = models["qwen3.6-35b-a3b"], models["deepseek-v4-flash"]["working_programs"]
    assert qwen["launches"] <= 560 and qwen["depth"] == 32_000
    assert qwen["working_programs"].keys() == {"experts, gate and up", "experts, down", "attention"}
    assert min(qwen["working_programs"].values()) >= H100_SMS
    del deepseek["attention, window only"]  # its 128 keys are too few to share out further
    assert len(deepseek) == 4 and min(deepseek.values()) >= H100_SMS


def listing(*instructions):
    return machine_code.parse("".join(f"/*{16 * index:04x}*/ {text} ;\n" for index, text in enumerate(instructions)))


def test_the_check_of_dependent_launches_sees_a_load_that_a_branch_lets_past_the_wait():
    assert machine_code.accesses_before_the_wait(listing("ACQBULK", "LDG.E R0, [R2]", "EXIT")) == 0
    assert machine_code.accesses_before_the_wait(listing("@P0 BRA 0x20", "ACQBULK", "LDG.E R0, [R2]", "EXIT")) == 1


def test_scheduling_notes_are_not_read_as_operands():
    (branch,) = listing("@P0 BRA 0x20 &req={1,0} ?trans5")
    assert (branch.operands, branch.target) == (["0x20"], 0x20)


@pytest.mark.parametrize(("pending", "writes"), [(0, 0), (1, 1)])
def test_the_check_of_operands_knows_how_many_products_a_wait_leaves_pending(pending, writes):
    product = "HGMMA.64x16x16.F32 R24, R56, gdesc[UR4], R24, gsb0"
    loop = listing("LDS.64 R58, [R2]", product, f"WARPGROUP.DEPBAR.LE gsb0, {pending:#x}", "BRA 0x0")
    assert machine_code.writes_to_pending_operands(loop) == writes

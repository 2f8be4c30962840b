"""Reads the SASS of a compiled kernel: its loops, its loads, and two kinds of race."""

import io
import itertools
import re
import subprocess
import tempfile
from typing import NamedTuple

SHARED_KIB = {70: 96, 75: 64, 80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # the most that one program may have
_INSTRUCTION_BYTES = 16
_GLOBAL_ACCESSES = "LDG", "LDGSTS", "STG", "ATOMG", "RED", "REDG", "ATOM", "LD", "ST"


class Instruction(NamedTuple):
    address: int
    is_conditional: bool
    opcode: str  # with its modifiers, as in LDG.E.128
    operands: list[str]

    @property
    def name(self):
        return self.opcode.partition(".")[0]

    @property
    def target(self):
        return int(self.operands[-1], 16) if self.name == "BRA" else None


def _run_on(data, tool, *flags):
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        command = [getattr(triton.knobs.nvidia, tool).path, *flags, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def registers_and_stack(cubin):
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", _run_on(cubin, "cuobjdump", "-res-usage")).groups())


def disassemble(cubins, architecture):
    """The instructions of each kernel. nvdisasm takes half a second to start, so it gets all their code at once."""
    from elftools.elf.elffile import ELFFile

    texts = []
    for cubin in cubins:
        (text,) = (each for each in ELFFile(io.BytesIO(cubin)).iter_sections() if each.name.startswith(".text"))
        texts.append(text.data())
    code = parse(_run_on(b"".join(texts), "nvdisasm", "--binary", f"SM{architecture}", "--no-dataflow"))
    bounds = [0, *itertools.accumulate(len(text) // _INSTRUCTION_BYTES for text in texts)]
    assert len(code) == bounds[-1], "some instructions were not disassembled"
    return [code[start:end] for start, end in itertools.pairwise(bounds)]


def parse(listing):
    """On sm_120, scheduling notes that start with & or ? may follow the operands."""
    found = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z][\w.]*)([^;&?]*)[^;]*;", listing)
    return [
        Instruction(int(address, 16), bool(condition), opcode, re.findall(r"[^,\s]+", operands))
        for address, condition, opcode, operands in found
    ]


def _loop_bounds(code):
    return [(each.target, each.address) for each in code if each.name == "BRA" and each.target < each.address]


def loop_around(code, inner):
    first, last = inner[0].address, inner[-1].address
    around = (x for x in _loop_bounds(code) if x[0] <= first and last <= x[1] and x != (first, last))
    start, end = min(around, key=lambda bounds: bounds[1] - bounds[0])
    return [each for each in code if start <= each.address <= end]


def product_loops(code):
    """The innermost loops that multiply matrices, on tensor cores or with many `dp4a` or scalar multiply-adds."""
    batches, loops = _loop_bounds(code), []
    for start, end in batches:
        if not any((start, end) != other and start <= other[0] and other[1] <= end for other in batches):
            loop = [each for each in code if start <= each.address <= end]
            names = [each.name for each in loop]
            if any("MMA" in name for name in names) or names.count("FFMA") + names.count("IDP") >= 32:
                loops.append(loop)
    return loops


def count(code, *names):
    return sum(each.name in names for each in code)


def accesses_before_the_wait(code):
    """Global loads and stores that some path reaches before `griddepcontrol.wait`, which is ACQBULK."""
    index_of = {each.address: index for index, each in enumerate(code)}
    seen, pending = set(), [0]
    while pending:
        index = pending.pop()
        if index in seen or index >= len(code):
            continue
        seen.add(index)
        each = code[index]
        always_leaves = each.name in ("ACQBULK", "EXIT") or (each.name == "BRA" and len(each.operands) == 1)
        if each.name == "BRA":
            pending.append(index_of[each.target])
        if each.is_conditional or not always_leaves:
            pending.append(index + 1)
    return count([code[index] for index in seen], *_GLOBAL_ACCESSES)


def _registers(operand, number):
    match = re.fullmatch(r"R(\d+)", operand.removesuffix(".reuse"))
    return set(range(int(match[1]), int(match[1]) + number)) if match else set()


def _written_registers(each):
    """An instruction's result is its first operand that is no predicate. Stores and comparisons have none."""
    results = [operand for operand in each.operands if not re.fullmatch(r"!?U?P(\d|T)", operand)]
    if not results or each.name.endswith("SETP") or each.name in ("HGMMA", "R2P", "BAR"):
        return set()
    modifiers = each.opcode.split(".")[1:]
    if each.name == "LDSM":
        number = int(modifiers[-1]) if modifiers[-1] in ("2", "4") else 1
    else:
        number = 4 if "128" in modifiers else 2 if {"64", "WIDE"} & set(modifiers) or each.name == "CS2R" else 1
    return _registers(results[0], number)


def writes_to_pending_operands(loop):
    """How many instructions overwrite a register that an unfinished `wgmma` (HGMMA) reads as its left operand.

    The products are committed in groups, and a wait lets the newest N groups stay pending. The loop is followed twice,
    since one round's writes can hit the products of the round before.
    """
    committed, uncommitted, culprits = [], set(), set()
    for each in loop + loop:
        if each.name == "HGMMA":
            uncommitted |= _registers(each.operands[1], 4)
            if "gsb0" in each.operands:
                committed.append(uncommitted)
                uncommitted = set()
        elif each.opcode.startswith("WARPGROUP.DEPBAR"):
            committed = committed[max(len(committed) - int(each.operands[-1], 16), 0) :]
        elif _written_registers(each) & uncommitted.union(*committed):
            culprits.add(each.address)
    return len(culprits)

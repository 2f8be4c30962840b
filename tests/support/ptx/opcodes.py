"""Translates a PTX statement into the core's instructions. An opcode that the core lacks is refused."""

import functools
import re
from typing import NamedTuple

from tests.support.ptx.library import Flag, core

# These change nothing here. Rounding to nearest is the default, and the rest concern caches, scopes and hints.
_IGNORED_MODIFIERS = {"rn", "uni", "sync", "aligned", "ca", "cg", "cs", "cta", "gpu", "sys", "relaxed", "volatile"}
_MODIFIER_FLAGS = {
    "nc": Flag.READ_ONLY,
    "acquire": Flag.ACQUIRE,
    "release": Flag.RELEASE,
    "acq_rel": Flag.ACQUIRE | Flag.RELEASE,
}
_WITHOUT_HANDLER = {
    "bra": Flag.BRANCH,
    "ret": Flag.EXIT,
    "bar": Flag.BARRIER | Flag.WARP_WIDE,
    "barrier": Flag.BARRIER | Flag.WARP_WIDE,
    "bar.warp": Flag.WARP_WIDE,
    "prefetch.global.L2": 0,
    "griddepcontrol.launch_dependents": 0,
}
_WARP_WIDE = "shfl", "redux", "ldmatrix", "stmatrix", "mma"


class Operation(NamedTuple):
    handler: int  # the address of a function in the core, or 0
    flags: int
    immediate: int | str  # a branch has its label here
    operands: list[str]
    results: list[str]  # those of the operands that it writes


@functools.cache
def _plain_opcode(opcode):
    """Return the opcode as the core spells it, and the flags that stand for its other modifiers."""
    name, *modifiers = opcode.replace("shared::cta", "shared").split(".")
    flags, kept = 0, [name]
    for modifier in modifiers:
        if modifier in _MODIFIER_FLAGS:
            flags |= _MODIFIER_FLAGS[modifier]
        elif modifier not in _IGNORED_MODIFIERS:
            kept.append(modifier)
    plain = ".".join(kept)
    if name in ("ld", "st"):
        plain = re.sub(r"\.[bf](\d+)$", r".u\1", plain)
    if name in _WARP_WIDE:
        flags |= Flag.WARP_WIDE
    if name in ("mma", "dp4a") or plain in ("fma.f32", "fma.f32x2"):
        flags |= Flag.MULTIPLY_ADD
    return plain, name, int(flags)


@functools.cache
def _handler(opcode):
    if handler := core().find_handler(opcode.encode()):
        return handler
    raise NotImplementedError(f"the PTX executor lacks the instruction {opcode}")


def operations_of(statement, is_wide):
    """Usually there is one. `is_wide` says whether a register has 64 bits."""
    opcode, name, flags = _plain_opcode(statement.opcode)
    groups, offset = statement.operands, statement.offsets[0] if statement.offsets else 0
    operands = [each for group in groups for each in group]
    if opcode in _WITHOUT_HANDLER:
        if _WITHOUT_HANDLER[opcode] & Flag.BARRIER and operands != ["0"]:
            raise NotImplementedError("the PTX executor has only the barrier of the whole block")
        return [Operation(0, int(_WITHOUT_HANDLER[opcode]), operands[0] if name == "bra" else 0, [], [])]

    results = [] if name in ("st", "stmatrix", "cp", "red") or not groups else groups[0]
    if name in ("ld", "ldmatrix", "atom"):  # the core takes the address first
        operands = [*groups[1], *groups[0], *operands[len(results) + 1 :]]
    elif name == "red":  # an atomic whose result is not wanted
        opcode, operands = opcode.replace("red", "atom"), [operands[0], "_", operands[1]]
    elif name == "mov" and len(operands) > 2:
        direction = "unpack" if len(results) > 1 else "pack"
        opcode = opcode.replace("mov", f"{direction}.v{len(operands) - 1}")
    elif opcode == "cp.async.shared.global":
        target, source, size, *size_read = operands
        opcode = f"cp.async.{int(size, 0)}"
        operands = [target, source, str(statement.offsets[1]), *(size_read or [size])]
    elif name in ("min", "max") and len(operands) == 4:
        opcode = opcode.replace(name, f"{name}3")
    elif name == "shfl" and len(results) > 1:
        raise NotImplementedError("the PTX executor lacks the predicate of shfl")

    operations = [Operation(_handler(opcode), flags, offset, operands, results)]
    if name == "ld" and not opcode.endswith("64"):  # a narrow load fills all of a 64-bit register
        widen = _handler("cvt.s64.s32" if re.search(r"\.s\d+$", opcode) else "cvt.u64.u32")
        operations += [Operation(widen, 0, 0, [each, each], [each]) for each in results if is_wide(each)]
    return operations

"""Assembles one kernel's PTX into the arrays that the core runs."""

import numpy as np

from tests.support.ptx import registers
from tests.support.ptx.library import INSTRUCTION, LANES, OPERANDS, Flag
from tests.support.ptx.opcodes import operations_of
from tests.support.ptx.parser import ParsedKernel, describe_line

PARAMETER_BYTES = 8  # each parameter has this much room, whatever its type


def _number(text):
    if text[:2].lower() in ("0f", "0d"):  # the bits of a float
        return int(text[2:], 16)
    return int(text.rstrip("U"), 0) % 2**64


class Program:
    def __init__(self, ptx):
        kernel = ParsedKernel(ptx)
        self.name = kernel.name
        self.parameter_count = len(kernel.parameters)
        self.tables = [np.frombuffer(data, np.uint8).copy() for data in kernel.tables.values()]
        self._ptx = ptx
        self._symbols = {name: PARAMETER_BYTES * index for index, name in enumerate(kernel.parameters)}
        self._symbols |= dict.fromkeys(kernel.memory_names, 0)
        self._symbols |= {name: table.ctypes.data for name, table in zip(kernel.tables, self.tables, strict=True)}

        def is_wide(name):
            return name.startswith(kernel.wide_prefixes)

        steps, starts = [], []  # each operation with its statement, and each statement's first step
        for statement in kernel.statements:
            starts.append(len(steps))
            steps += [(statement, operation) for operation in operations_of(statement, is_wide)]
        used_labels = {operation.immediate for _, operation in steps if operation.flags & int(Flag.BRANCH)}
        targets = {label: starts[kernel.labels[label]] for label in used_labels}
        places, self.registers = registers.allocate(self._basic_blocks(steps, set(targets.values())), is_wide)
        self._lines = np.array([statement.line for statement, _ in steps])
        self._assemble(steps, targets, places)

    def describe(self, instruction):
        return describe_line(self._ptx, self._lines[instruction])

    def _is_constant(self, operand):
        return operand[0] in "-0123456789" or operand in self._symbols

    def _basic_blocks(self, steps, targets):
        """In the form that `registers.allocate` takes."""
        blocks = [[]]
        for index, (statement, operation) in enumerate(steps):
            if index in targets:
                blocks.append([])
            names = [each for each in operation.operands if not self._is_constant(each)]
            blocks[-1].append(([*names, statement.guard] if statement.guard else names, operation.results))
        return blocks

    def _assemble(self, steps, targets, places):
        constants = {}  # each value with its operand. A constant takes two registers, so it serves as any type.

        def operand(text):
            if text not in places:
                value = self._symbols[text] if text in self._symbols else _number(text)
                places[text] = constants.setdefault(value, -2 * (len(constants) + 1))
            return places[text]

        rows = []
        for statement, (handler, flags, immediate, operands, _) in steps:
            guard = 0
            if statement.guard:
                guard = operand(statement.guard)
                flags |= Flag.GUARDED | (Flag.GUARD_NEGATED if statement.is_guard_negated else 0)
            numbers = [*map(operand, operands), *[0] * (OPERANDS - len(operands))]
            rows.append((handler, flags, guard, targets.get(immediate, immediate), numbers))
        self.code = np.array(rows, INSTRUCTION)

        words = np.array(list(reversed(constants)), np.uint64).view(np.uint32).repeat(LANES)
        room = np.empty(len(words) + LANES, np.uint32)
        start = -room.ctypes.data % 64 // 4  # the core reads registers with aligned loads
        self.constants = room[start : start + len(words)]
        self.constants[:] = words

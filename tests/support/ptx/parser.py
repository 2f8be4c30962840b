"""Splits one kernel's PTX into its declarations and its statements."""

import re
from pathlib import Path
from typing import NamedTuple

_COMMENT = re.compile(r"//.*")
_LABEL = re.compile(r"([\w$]+):(?!:)\s*")
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{.*?\}|\[.*?\]|[^,\s]+")
_NAME = re.compile(r"[^{}|,\s]+")


class Statement(NamedTuple):
    line: int
    guard: str | None  # a predicate register
    is_guard_negated: bool
    opcode: str
    operands: list[list[str]]  # A vector has several names. An address has its base, and its offset goes to `offsets`.
    offsets: list[int]


class ParsedKernel:
    def __init__(self, ptx):
        text = _COMMENT.sub("", ptx.partition(".section")[0])
        self.name = re.search(r"\.entry (\w+)", text)[1]
        self.parameters = re.findall(r"\.param [^,]*?(\w+_param_\d+)", text)
        self.memory_names = re.findall(r"\.(?:shared|local) \.align \d+ \.b8\s+(\w+)", text)
        self.wide_prefixes = tuple(re.findall(r"\.reg \.[bfsu]64\s+([%\w]+)", text))  # of 64-bit registers' names
        self.tables = {  # the math library's constants
            name: bytes(map(int, numbers.split(","))).ljust(int(size), b"\0")
            for name, size, numbers in re.findall(r"\.global \.align \d+ \.b8 (\S+)\[(\d+)\] = \{(.*?)\}", text, re.S)
        }
        self.statements = []
        self.labels = {}  # each with the index of the statement that follows it
        lines = text.split("\n")
        for number in range(lines.index("{"), len(lines)):
            for piece in lines[number].split(";"):
                self._read(piece.strip().lstrip("{} \t"), number)

    def _read(self, text, line):
        if not text or text[0] == ".":
            return
        if label := _LABEL.match(text):
            self.labels[label[1]] = len(self.statements)
            self._read(text[label.end() :], line)
            return
        negation, guard, opcode, rest = _STATEMENT.fullmatch(text).groups()
        operands, offsets = [], []
        for operand in _OPERAND.findall(rest):
            if operand[0] == "[":
                operand, _, offset = operand.strip("[] ").partition("+")
                offsets.append(int(offset or "0", 0))
            operands.append(_NAME.findall(operand))
        self.statements.append(Statement(line, guard, bool(negation), opcode, operands, offsets))


def describe_line(ptx, line):
    """A line of PTX, after the line of Python that it was compiled from."""
    lines = ptx.split("\n")
    text = " ".join(_COMMENT.sub("", lines[line]).split())
    places = re.findall(r"\.loc\s+(\d+) (\d+)", "\n".join(lines[:line]))
    if not places:
        return f"`{text}`"
    file, number = places[-1]
    path = re.search(rf'\.file\s+{file} "(.*?)"', ptx)[1]
    return f"{Path(path).name}:{number}, `{text}`"

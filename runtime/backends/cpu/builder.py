"""A thin layer over llvmlite that lets kernels be written as Python expressions.

Addresses are 64-bit integers. Integers are signed unless a method says otherwise. No operation carries a fast-math
flag, so LLVM keeps every rounding where the kernel put it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
VOID = ir.VoidType()
LANES = 16  # of a kernel's vectors on every machine; LLVM splits them over narrower registers


def vec(element: ir.Type, lanes: int = LANES) -> ir.Type:
    return ir.VectorType(element, lanes)


@functools.lru_cache(maxsize=4096)
def _integer_vector(bits: int, numbers: tuple[int, ...]) -> ir.Constant:
    """llvmlite makes and prints a vector one lane at a time, and kernels use the same ones again and again."""
    return vec(ir.IntType(bits), len(numbers))(list(numbers))


def _element(kind: ir.Type) -> ir.Type:
    return getattr(kind, "element", kind)


def _bits(kind: ir.Type) -> int:
    return {F16: 16, F32: 32, F64: 64}.get(kind) or kind.width


def _binary(on_ints: str, on_floats: str = "", swap: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        a, b = self.k.alike(other, self) if swap else self.k.alike(self, other)
        return Value(self.k, getattr(self.k.ir, on_floats if self.is_float else on_ints)(a.raw, b.raw))

    return apply


def _comparison(sign: str) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        a, b = self.k.alike(self, other)
        compare = self.k.ir.fcmp_ordered if self.is_float else self.k.ir.icmp_signed
        return Value(self.k, compare(sign, a.raw, b.raw))

    return apply


class Value:
    """A scalar or a vector. A Python number or a scalar operand is spread to match the other side."""

    def __init__(self, k: "Builder", raw: ir.Value) -> None:
        self.k, self.raw, self.type = k, raw, raw.type
        self.element = _element(raw.type)
        self.lanes: int = getattr(raw.type, "count", 0)
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __rsub__ = _binary("sub", "fsub"), _binary("sub", "fsub", swap=True)
    __truediv__ = _binary("", "fdiv")
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")  # of numbers that are not negative
    __and__, __or__, __xor__ = _binary("and_"), _binary("or_"), _binary("xor")
    __lshift__, __rshift__, shift_signed = _binary("shl"), _binary("lshr"), _binary("ashr")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    equals = _comparison("==")

    def __invert__(self) -> "Value":
        return Value(self.k, self.k.ir.not_(self.raw))

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is known only when it runs; use `when` or `choose`")

    def __getitem__(self, lane: "int | Value") -> "Value":
        return Value(self.k, self.k.ir.extract_element(self.raw, I32(lane) if isinstance(lane, int) else lane.raw))

    def to(self, element: ir.Type, unsigned: bool = False) -> "Value":
        """Convert each lane's number."""
        b, to_float, wider = self.k.ir, not isinstance(element, ir.IntType), _bits(element) > _bits(self.element)
        if self.is_float:
            convert = b.fptosi if not to_float else b.fpext if wider else b.fptrunc
        else:
            convert = b.sitofp if to_float else b.trunc if not wider else b.zext if unsigned else b.sext
        return Value(self.k, convert(self.raw, vec(element, self.lanes) if self.lanes else element))

    def view(self, element: ir.Type) -> "Value":
        """Read the same bits as lanes of another type."""
        lanes = max(self.lanes, 1) * _bits(self.element) // _bits(element)
        return Value(self.k, self.k.ir.bitcast(self.raw, vec(element, lanes) if self.lanes or lanes > 1 else element))

    def spread(self, lanes: int = LANES) -> "Value":
        single = self.k.ir.insert_element(vec(self.type, 1)(ir.Undefined), self.raw, I32(0))
        return Value(self.k, single).pick([0] * lanes)

    def pick(self, lanes: Sequence[int], second: "Value | None" = None) -> "Value":
        """Gather lanes. Those past the end come from `second`, or are zero."""
        other = self.type(None) if second is None else second.raw
        return Value(self.k, self.k.ir.shuffle_vector(self.raw, other, _integer_vector(32, tuple(lanes))))

    def split(self, parts: int) -> list["Value"]:
        size = self.lanes // parts
        return [self.pick(range(start, start + size)) for start in range(0, self.lanes, size)]

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Reduce the lanes by halves, which is one fixed order."""
        return self[0] if self.lanes == 1 else combine(*self.split(2)).fold(combine)

    def sum(self) -> "Value":
        return self.fold(Value.__add__)

    def choose(self, if_true: Any, if_false: Any) -> "Value":
        a, b = self.k.alike(if_true, if_false)
        if self.lanes and not a.lanes:
            a, b = a.spread(self.lanes), b.spread(self.lanes)
        return Value(self.k, self.k.ir.select(self.raw, a.raw, b.raw))

    def at_least(self, floor: Any) -> "Value":
        """The larger of the two. A NaN in `self` is kept."""
        return (self < floor).choose(floor, self)

    def at_most(self, ceiling: Any) -> "Value":
        return (self > ceiling).choose(ceiling, self)

    def ceil_div(self, divisor: Any) -> "Value":
        return (self + divisor - 1) // divisor

    def load(self, kind: ir.Type) -> "Value":
        return Value(self.k, self.k.ir.load(self.pointer(kind), align=1))

    def store(self, value: "Value") -> None:
        self.k.ir.store(value.raw, self.pointer(value.type), align=1)

    def pointer(self, kind: ir.Type) -> ir.Value:
        return self.k.ir.inttoptr(self.raw, kind.as_pointer())


def join(parts: Sequence[Value]) -> Value:
    """The inverse of `Value.split`."""
    if len(parts) == 1:
        return parts[0]
    low, high = join(parts[: len(parts) // 2]), join(parts[len(parts) // 2 :])
    return low.pick(range(2 * low.lanes), high)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Of a square matrix. Each round swaps one bit of the row's index with that bit of the lane's."""
    rows, lanes = list(rows), len(rows)
    for bit in (1 << n for n in range(lanes.bit_length() - 1)):
        from_low = [lanes + (lane ^ bit) if lane & bit else lane for lane in range(lanes)]
        from_high = [lanes + lane if lane & bit else lane ^ bit for lane in range(lanes)]
        for low in (index for index in range(lanes) if not index & bit):
            first, second = rows[low], rows[low | bit]
            rows[low], rows[low | bit] = first.pick(from_low, second), first.pick(from_high, second)
    return rows


class Variable:
    """A value that loops and branches can change."""

    def __init__(self, initial: Value) -> None:
        self._k = initial.k
        with self._k.ir.goto_entry_block():
            self._slot = self._k.ir.alloca(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._k, self._k.ir.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._k.ir.store(new.raw, self._slot)


FUNCTION = ir.FunctionType(I64, [I64] * 3)


class Builder:
    """Builds one function of three 64-bit words that returns a fourth."""

    def __init__(self, name: str) -> None:
        self.module = ir.Module(name)
        function = ir.Function(self.module, FUNCTION, name)
        function.attributes.add("nounwind")
        self.ir = ir.IRBuilder(function.append_basic_block())
        body = function.append_basic_block()
        self.ir.branch(body)
        self.ir.position_at_end(body)
        self.parameters = [Value(self, parameter) for parameter in function.args]

    def constant(self, kind: ir.Type, number: Any = 0) -> Value:
        if isinstance(kind, ir.VectorType):
            number = list(number) if isinstance(number, Sequence) else [number] * kind.count
            if isinstance(kind.element, ir.IntType) and len(number) == kind.count:
                return Value(self, _integer_vector(kind.element.width, tuple(number)))
        return Value(self, kind(number))

    def vector(self, lanes: Sequence[Value]) -> Value:
        result = vec(lanes[0].type, len(lanes))(ir.Undefined)
        for index, lane in enumerate(lanes):
            result = self.ir.insert_element(result, lane.raw, I32(index))
        return Value(self, result)

    def table(self, name: str, data: bytes) -> Value:
        """The address of constant data."""
        if name not in self.module.globals:
            kind = ir.ArrayType(I8, len(data))
            table = ir.GlobalVariable(self.module, kind, name)
            table.initializer, table.global_constant, table.linkage = kind(bytearray(data)), True, "private"
            table.align = 64
        return Value(self, self.ir.ptrtoint(self.module.globals[name], I64))

    def variable(self, kind: ir.Type, number: Any = 0) -> Variable:
        return Variable(self.constant(kind, number))

    def alike(self, a: Any, b: Any) -> tuple[Value, Value]:
        model = max((x for x in (a, b) if isinstance(x, Value)), key=lambda x: x.lanes)

        def matched(x: Any) -> Value:
            if not isinstance(x, Value):
                return self.constant(model.type, x)
            return x.spread(model.lanes) if x.lanes < model.lanes else x

        return matched(a), matched(b)

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        """Call an LLVM intrinsic."""
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = self.module.globals.get(name) or ir.Function(self.module, kind, name)
        return Value(self, self.ir.call(function, [argument.raw for argument in arguments]))

    def prefetch(self, address: Value, nbytes: int, cache_level: int = 1) -> None:
        read, locality, data = (self.constant(I32, flag) for flag in (0, 4 - cache_level, 1))  # LLVM's 3 means L1
        for offset in range(0, nbytes, 64):
            self.call("llvm.prefetch.p0", VOID, Value(self, (address + offset).pointer(I8)), read, locality, data)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.ir.if_then(condition.raw):
            yield

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        test, body, after = (self.ir.append_basic_block() for _ in range(3))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().raw, body, after)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(after)

    @contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = Variable(self.constant(I64) + start)
        with self.repeat_while(lambda: counter.value < stop):
            index = counter.value
            yield index
            counter.value = index + step

    def steps(self, start: int, stop: int, step: int, unrolled: bool) -> Iterator[Value]:
        """Emit the caller's loop body once for each index, or once within a loop."""
        if unrolled:
            yield from (self.constant(I64, index) for index in range(start, stop, step))
        else:
            with self.loop(start, stop, step) as index:
                yield index

    def cases(self, count: Value, most: int) -> Iterator[int]:
        """Emit the caller's loop body once for each value from 1 to `most` that `count` may have."""
        for known in range(1, most + 1):
            with self.when(count.equals(known)):
                yield known

    def finish(self, result: Value | int = 0) -> None:
        self.ir.ret((self.constant(I64) + result).raw)

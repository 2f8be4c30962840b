"""What differs between processors: how bytes are multiplied and summed, and how many sums fit in the registers.

Integer sums are exact, so every instruction set gives the same integers.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import binding, ir
from numpy._core._multiarray_umath import __cpu_features__

from longdraft.gguf_loader.blocks import BlockType
from longdraft.gguf_loader.errors import BadInput
from longdraft.runtime.backends.cpu.builder import F16, F32, I8, I16, I32, I64, LANES, VOID, Builder, Value, join, vec
from longdraft.runtime.backends.cpu.layout import gains_from_start_offsets, quads_in_16_bits


@dataclass(frozen=True)
class Group:
    """Weights that share a scale, for 16 output rows. A quad is four consecutive codes of each row, one row a lane."""

    quads: int
    quad: Callable[[int], Value]
    bits: int
    scale: Value | None  # in both 16-bit halves of each lane
    # If given, `quad` has the codes' sizes, and this has all ones in the bytes of negative codes. See `splits_signs`.
    negatives: Callable[[int], Value] | None = None
    # For each token, the address of the two int16 values that its sums start from. See `gains_from_start_offsets`.
    start_offsets: list[Value] | None = None


@dataclass(frozen=True)
class WeightPrefetch:
    """How a matrix product prefetches its weights. This changes only the speed."""

    bytes_ahead: int
    cache_level: int  # 1 is L1, and 2 is L2


_DEFAULT_PREFETCH = WeightPrefetch(bytes_ahead=3072, cache_level=1)
# The keys are LLVM's names for processors. A setting that helps one processor can slow another, so measure each.
_AVX512_PREFETCH_BY_PROCESSOR = {
    # Q4_K_M decodes 14% faster than with the default.
    "znver4": WeightPrefetch(bytes_ahead=6144, cache_level=2),
    # Q4_K_M decodes 5% faster than with the default. Prefetching into L2 is slower than the default.
    "znver5": WeightPrefetch(bytes_ahead=6144, cache_level=1),
}


class Isa:
    """The portable form: LLVM picks the machine's baseline vector instructions."""

    name = "portable"
    needs: tuple[str, ...] = ()  # processor features, by numpy's names
    triple = ""  # for compiling on another kind of machine
    cpu = "generic"
    features: tuple[str, ...] = ()
    tokens = 2  # rows of activations that share one pass over the weights
    # A prefill multiplies so many panels by so many rows at once. With several panels, each load serves more products.
    panels, panel_tokens = 1, 2
    float_sums = 6  # vectors of running sums that fit in the registers, beside what is added to them
    signed_from = 0  # `add_group` takes codes of at least this many bits with their zero point subtracted
    fuses = False
    # Whether byte codes are multiplied faster as sizes and signs. A negative code's size then meets the input's
    # complement, which is one less than its negative. So the caller must add those sizes to the sum.
    splits_signs = False
    # Whether a prefill prefetches the next pass's activations. This gains 4% with AVX2, and nothing with AVX-512.
    prefetches_inputs = False
    weight_prefetch = _DEFAULT_PREFETCH
    longest_word_table = 0  # for which `look_up_words` is faster than scalar loads

    def takes_signed(self, bits: int) -> bool:
        return bits >= self.signed_from

    def uses_start_offsets(self, kind: BlockType) -> bool:
        """See `gains_from_start_offsets`."""
        return False

    def add_group(self, totals: list[Value], group: Group, inputs: list[Value]) -> list[Value]:
        """Add to each token's total the group's scaled dot product with the int8 values at that token's address."""
        sums = totals if group.scale is None else [total.k.constant(total.type) for total in totals]
        for index in range(group.quads):
            codes = group.quad(index)
            sums = [self._dot(s, codes, _quad_at(x, index, s.lanes)) for s, x in zip(sums, inputs, strict=True)]
        if group.scale is None:
            return sums
        return [total + s * group.scale.shift_signed(16) for total, s in zip(totals, sums, strict=True)]

    def add_pairs(self, total: Value, a: Value, b: Value) -> Value:
        """Multiply the signed 16-bit halves of each lane, and add both products."""
        (a_low, a_high), (b_low, b_high) = _halves(a, 16), _halves(b, 16)
        return total + a_low * b_low + a_high * b_high

    def multiply_q15(self, a: Value, b: Value) -> Value:
        """The rounded `a * b / 2**15` of 32 int16 lanes. No lane has -32768 on both sides."""
        return (a.to(I32) * b.to(I32) + 2**14).shift_signed(15).to(I16)

    def look_up(self, table: tuple[int, ...], codes: Value) -> Value:
        """Replace each byte, which is below the table's length, by its entry."""
        if len(table) == 1:
            return codes.k.constant(codes.type, table[0])
        half = len(table) // 2
        return (codes & half).equals(0).choose(self.look_up(table[:half], codes), self.look_up(table[half:], codes))

    def look_up_words(self, table: Value, length: int, indices: Value) -> Value:
        """Replace each of 32 int16 by its entry in a table of int16. The table's length is a power of two."""
        if length == 64:
            return self._look_up_64_words(table, indices)
        half = length // 2
        low, high = (self.look_up_words(start, half, indices) for start in (table, table + 2 * half))
        return (indices & half).equals(0).choose(low, high)

    def _look_up_64_words(self, table: Value, indices: Value) -> Value:
        return table.k.vector([(table + (indices[lane] & 63).to(I64) * 2).load(I16) for lane in range(indices.lanes)])

    def from_half(self, bits: Value) -> Value:
        wide = bits.to(I32, unsigned=True)
        magnitude = (wide & 0x7FFF) << 13
        finite = (magnitude.view(F32) * 2.0**112).view(I32)
        return ((magnitude >= 0x0F800000).choose(magnitude | 0x7F800000, finite) | (wide & 0x8000) << 16).view(F32)

    def to_half(self, x: Value) -> Value:
        """Round to nearest even. `x` is NaN or within float16's range."""
        bits = x.view(I32)
        size = bits & 0x7FFFFFFF
        subnormal = (size.view(F32) + 0.5).view(I32) - 0x3F000000
        normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
        half = (size > 0x7F800000).choose(0x7E00, (size < 113 << 23).choose(subnormal, normal))
        return (half | bits >> 16 & 0x8000).to(I16)

    def pause(self, k: Builder) -> None:
        """Tell the core that this thread is only waiting."""

    def _dot(self, total: Value, codes: Value, x: Value) -> Value:
        (w_low, w_high), (x_low, x_high) = _halves(codes.view(I16), 8), _halves(x.view(I16), 8)
        low, high = _halves((w_low * x_low + w_high * x_high).view(I32), 16)
        return total + low + high


def _quad_at(inputs: Value, index: int, lanes: int = LANES) -> Value:
    return (inputs + 4 * index).load(I32).spread(lanes)


def _halves(x: Value, bits: int) -> tuple[Value, Value]:
    return (x << bits).shift_signed(bits), x.shift_signed(bits)


def _by_register(name: str, result: ir.Type, parts: int, *operands: Value) -> Value:
    pieces = zip(*(operand.split(parts) for operand in operands), strict=True)
    return join([operands[0].k.call(name, result, *piece) for piece in pieces])


def _pinned(x: Value, parts: int, register: str) -> Value:
    """Hide a running sum from the optimizer, which would regroup the additions until the registers spill."""
    pieces = x.split(parts)
    kind = ir.FunctionType(pieces[0].type, [pieces[0].type])
    return join([Value(x.k, x.k.ir.asm(kind, "", f"={register},0", [piece.raw], True)) for piece in pieces])


class _Native(Isa):
    fuses = True

    def from_half(self, bits: Value) -> Value:
        return bits.view(F16).to(F32)

    def to_half(self, x: Value) -> Value:
        return x.to(F16).view(I16)


class _X86(_Native):
    triple = "x86_64-unknown-linux-gnu"
    cpu = "haswell"

    def pause(self, k: Builder) -> None:
        k.call("llvm.x86.sse2.pause", VOID)

    def look_up(self, table: tuple[int, ...], codes: Value) -> Value:
        return _by_register("llvm.x86.avx2.pshuf.b", vec(I8, 32), 2, codes.k.constant(codes.type, table * 4), codes)


class Avx2(_X86):
    name = "avx2"
    needs = ("AVX2", "FMA3", "F16C")
    features = ("avx2", "fma", "f16c", "bmi2")
    signed_from = 8
    tokens = panel_tokens = 4
    splits_signs = True
    prefetches_inputs = True

    def uses_start_offsets(self, kind: BlockType) -> bool:
        return gains_from_start_offsets(kind)

    def add_group(self, totals: list[Value], group: Group, inputs: list[Value]) -> list[Value]:
        k = totals[0].k
        scale = k.constant(vec(I32), 0x10001) if group.scale is None else group.scale
        if group.bits == 8:
            return self._add_bytes(totals, group, inputs, scale)
        if group.start_offsets:
            run, starts = group.quads, [address.load(I32).spread().view(I16) for address in group.start_offsets]
        else:
            run, starts = quads_in_16_bits(2**group.bits - 1), [k.constant(vec(I16, 32))] * len(inputs)
        for first in range(0, group.quads, run):
            sums = starts.copy()
            for index in range(first, min(first + run, group.quads)):
                codes = group.quad(index).view(I8)
                for token, address in enumerate(inputs):
                    x = _quad_at(address, index).view(I8)
                    products = _by_register("llvm.x86.avx2.pmadd.ub.sw", vec(I16, 16), 2, codes, x)
                    sums[token] = _pinned(sums[token] + products, 2, "x")
            totals = [self.add_pairs(total, s, scale) for total, s in zip(totals, sums, strict=True)]
        return totals

    def _add_bytes(self, totals: list[Value], group: Group, inputs: list[Value], scale: Value) -> list[Value]:
        """Two products of whole bytes could saturate 16 bits. Sizes up to 128 cannot, so the input takes the sign."""
        totals = totals.copy()
        for index in range(group.quads):
            codes = group.quad(index).view(I8)
            sizes = codes if group.negatives else (codes < 0).choose(0 - codes, codes)
            negatives = group.negatives(index) if group.negatives else None
            for token, address in enumerate(inputs):
                if negatives is None:
                    x = _by_register("llvm.x86.avx2.psign.b", vec(I8, 32), 2, _quad_at(address, index).view(I8), codes)
                else:  # `psign` would compete with the multiplications for the same two ports
                    x = (_quad_at(address, index) ^ negatives).view(I8)
                products = _by_register("llvm.x86.avx2.pmadd.ub.sw", vec(I16, 16), 2, sizes, x)
                totals[token] = self.add_pairs(totals[token], products, scale)
        return totals

    def add_pairs(self, total: Value, a: Value, b: Value) -> Value:
        return _pinned(total + _by_register("llvm.x86.avx2.pmadd.wd", vec(I32, 8), 2, a.view(I16), b.view(I16)), 2, "x")

    def multiply_q15(self, a: Value, b: Value) -> Value:
        return _by_register("llvm.x86.avx2.pmul.hr.sw", vec(I16, 16), 2, a, b)


class Avx512Vnni(_X86):
    name = "avx512vnni"
    needs = ("AVX512_SKX", "AVX512VNNI")
    features = (*Avx2.features, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")
    signed_from = 9
    tokens = 8
    panels, panel_tokens = 2, 4
    float_sums = 24
    longest_word_table = 1024

    def __init__(self, processor: str = "generic") -> None:
        """`processor` is LLVM's name for a processor. It chooses only the weight prefetch."""
        self.weight_prefetch = _AVX512_PREFETCH_BY_PROCESSOR.get(processor, _DEFAULT_PREFETCH)

    def add_pairs(self, total: Value, a: Value, b: Value) -> Value:
        return _by_register("llvm.x86.avx512.vpdpwssd.512", vec(I32), total.lanes // LANES, total, a, b)

    def multiply_q15(self, a: Value, b: Value) -> Value:
        return a.k.call("llvm.x86.avx512.pmul.hr.sw.512", a.type, a, b)

    def _look_up_64_words(self, table: Value, indices: Value) -> Value:
        low, high = table.load(indices.type), (table + 64).load(indices.type)
        return table.k.call("llvm.x86.avx512.vpermi2var.hi.512", indices.type, low, indices, high)

    def _dot(self, total: Value, codes: Value, x: Value) -> Value:
        return _by_register("llvm.x86.avx512.vpdpbusd.512", vec(I32), total.lanes // LANES, total, codes, x)


class Neon(_Native):
    name = "neon"
    needs = ("ASIMDDP",)
    triple = "aarch64-unknown-linux-gnu"
    features = ("neon", "dotprod")
    tokens = panel_tokens = 4

    def pause(self, k: Builder) -> None:
        k.call("llvm.aarch64.isb", VOID, k.constant(I32, 15))

    def look_up(self, table: tuple[int, ...], codes: Value) -> Value:
        entries = codes.k.constant(codes.type, table * 4)
        return _by_register("llvm.aarch64.neon.tbl1.v16i8", vec(I8, 16), 4, entries, codes)

    def add_pairs(self, total: Value, a: Value, b: Value) -> Value:
        """Written so, each half becomes widening multiply-adds (`smlal`)."""
        for half in (range(0, 2 * LANES, 2), range(1, 2 * LANES, 2)):
            total = _pinned(total + a.view(I16).pick(half).to(I32) * b.view(I16).pick(half).to(I32), 4, "w")
        return total

    def multiply_q15(self, a: Value, b: Value) -> Value:
        return _by_register("llvm.aarch64.neon.sqrdmulh.v8i16", vec(I16, 8), 4, a, b)

    def _dot(self, total: Value, codes: Value, x: Value) -> Value:
        return _by_register("llvm.aarch64.neon.sdot.v4i32.v16i8", vec(I32, 4), 4, total, codes.view(I8), x.view(I8))


ISAS = (Avx512Vnni(binding.get_host_cpu_name()), Avx2(), Neon(), Isa())  # fastest first


def usable_isas() -> list[Isa]:
    """numpy asks the processor itself. LLVM's own list leaves out Arm's dot product."""
    return [isa for isa in ISAS if all(map(__cpu_features__.get, isa.needs))]


def best_isa() -> Isa:
    """The fastest instruction set of this processor, or the one that LONGDRAFT_CPU_ISA names."""
    usable = {isa.name: isa for isa in usable_isas()}
    name = os.environ.get("LONGDRAFT_CPU_ISA") or next(iter(usable))
    if name not in usable:
        raise BadInput(f"LONGDRAFT_CPU_ISA is {name!r}, but this processor runs only: {', '.join(usable)}.")
    return usable[name]

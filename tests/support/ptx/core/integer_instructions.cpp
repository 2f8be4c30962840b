// Integer arithmetic, bit operations, predicates and moves.
#include "lanewise.h"

// These give the same bits whether the type is signed or not. Unsigned C++ arithmetic wraps, as PTX's does.
template <class T>
static void define_any_sign() {
  using Wide = std::conditional_t<sizeof(T) == 8, u64, u32>;
  constexpr u32 BITS = 8 * sizeof(T);
  for (const char* kind : {".b", ".u", ".s"}) {
    std::string type = kind + std::to_string(BITS);
    define("add" + type, [](Wide a, Wide b) -> T { return a + b; });
    define("sub" + type, [](Wide a, Wide b) -> T { return a - b; });
    define("neg" + type, [](Wide a) -> T { return -a; });
    define("mul.lo" + type, [](Wide a, Wide b) -> T { return a * b; });
    define("mad.lo" + type, [](Wide a, Wide b, Wide c) -> T { return a * b + c; });
    define("and" + type, [](T a, T b) -> T { return a & b; });
    define("or" + type, [](T a, T b) -> T { return a | b; });
    define("xor" + type, [](T a, T b) -> T { return a ^ b; });
    define("not" + type, [](T a) -> T { return ~a; });
    define("shl" + type, [](Wide a, u32 by) -> T { return by >= BITS ? 0 : a << by % BITS; });
    define("popc" + type, [](T a) -> u32 { return std::popcount(a); });
    define("clz" + type, [](T a) -> u32 { return std::countl_zero(a); });
    define("setp.eq" + type, [](T a, T b) -> u32 { return a == b; });
    define("setp.ne" + type, [](T a, T b) -> u32 { return a != b; });
  }
  for (const char* kind : {".b", ".u", ".s", ".f"}) {
    std::string type = kind + std::to_string(BITS);
    define("mov" + type, [](T a) { return a; });
    define("selp" + type, [](T a, T b, u32 takes_a) { return takes_a ? a : b; });
  }
}

template <class T>
static T shift_right(T a, u32 by) {
  constexpr u32 BITS = 8 * sizeof(T);
  T shifted = a >> std::min(by, BITS - 1);
  return by >= BITS && std::is_unsigned_v<T> ? 0 : shifted;
}

template <class T, bool IS_REMAINDER>
static void divide(Warp& warp, const Instruction& instruction, Mask active) {
  const Register* divisors = warp.source(instruction.operands[2]);
  for_each_lane(active, [&](int lane) {
    if (!read_lane<T>(divisors, lane)) throw Fault{"a division by zero"};
  });
  lanewise([](T a, T b) -> T {
    if (!b) return 0;  // in a lane that is not active
    if (std::is_signed_v<T> && b == T(-1)) return IS_REMAINDER ? 0 : -std::make_unsigned_t<T>(a);
    return IS_REMAINDER ? a % b : a / b;
  })(warp, instruction, active);
}

// `Double` has twice the bits of T.
template <class T, class Double>
static void define_by_sign() {
  static constexpr u32 BITS = 8 * sizeof(T);
  std::string type = "." + type_name<T>();
  define("min" + type, [](T a, T b) { return std::min(a, b); });
  define("max" + type, [](T a, T b) { return std::max(a, b); });
  define("abs" + type, [](T a) -> T { return a < 0 ? -std::make_unsigned_t<T>(a) : a; });
  define("shr" + type, [](T a, u32 by) { return shift_right(a, by); });
  define("mul.hi" + type, [](T a, T b) -> T { return Double(a) * b >> BITS; });
  define("setp.lt" + type, [](T a, T b) -> u32 { return a < b; });
  define("setp.le" + type, [](T a, T b) -> u32 { return a <= b; });
  define("setp.gt" + type, [](T a, T b) -> u32 { return a > b; });
  define("setp.ge" + type, [](T a, T b) -> u32 { return a >= b; });
  define("bfe" + type, [](T a, u8 start, u8 length) -> T {
    u32 unused = BITS - std::min<u32>(length, BITS);
    return length ? T(std::make_unsigned_t<T>(shift_right(a, start)) << unused % BITS) >> unused % BITS : 0;
  });
  define_handler("div" + type, divide<T, false>);
  define_handler("rem" + type, divide<T, true>);
  if constexpr (BITS < 64) {
    using Bits = std::make_unsigned_t<Double>;
    define("mul.wide" + type, [](T a, T b) -> Bits { return Double(a) * b; });
    define("mad.wide" + type, [](T a, T b, Bits c) -> Bits { return Double(a) * b + c; });
  }
}

// Each nibble of the selector names a byte of (a, b). Its top bit asks for that byte's sign in all eight bits.
static u32 permute_bytes(u32 a, u32 b, u32 selector) {
  u32 result = 0;
#pragma GCC unroll 4
  for (int place = 0; place < 4; place++) {
    u32 nibble = selector >> 4 * place;
    u32 byte = (nibble & 4 ? b : a) >> 8 * (nibble & 3) & 255;
    result |= (nibble & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
  }
  return result;
}

// The math library's long multiplication: `mad.lo.cc` leaves a carry, which `madc.hi` adds.
template <bool IS_HIGH>
static void multiply_with_carry(Warp& warp, const Instruction& instruction, Mask active) {
  for_each_lane(active, [&](int lane) {
    auto operand = [&](int index) -> u64 { return warp.source(instruction.operands[index])->lane[lane]; };
    u32& carry = warp.registers[CARRY].lane[lane];
    u64 product = operand(1) * operand(2);
    u64 sum = operand(3) + (IS_HIGH ? (product >> 32) + carry : u32(product));
    warp.registers[instruction.operands[0]].lane[lane] = sum;
    if (!IS_HIGH) carry = sum >> 32;
  });
}

// `mov` from a register to a list of narrower ones. The register is the last operand.
template <class T, int PARTS>
static void unpack(Warp& warp, const Instruction& instruction, Mask active) {
  constexpr int BITS = 8 * sizeof(T) / PARTS;
  const Register* source = warp.source(instruction.operands[PARTS]);
  Register parts[PARTS];
  for (int part = 0; part < PARTS; part++) {
    for (int lane = 0; lane < LANES; lane++) parts[part].lane[lane] = read_lane<T>(source, lane) >> BITS * part;
  }
  for (int part = 0; part < PARTS; part++) warp.set(instruction.operands[part], parts[part], active);
}

void define_integer_instructions() {
  define_any_sign<u16>();
  define_any_sign<u32>();
  define_any_sign<u64>();
  define_by_sign<u16, u32>();
  define_by_sign<i16, i32>();
  define_by_sign<u32, u64>();
  define_by_sign<i32, i64>();
  define_by_sign<u64, unsigned __int128>();
  define_by_sign<i64, __int128>();

  define("mov.pred", [](u32 a) { return a & 1; });
  define("not.pred", [](u32 a) { return ~a & 1; });
  define("and.pred", [](u32 a, u32 b) { return a & b & 1; });
  define("or.pred", [](u32 a, u32 b) { return (a | b) & 1; });
  define("xor.pred", [](u32 a, u32 b) { return (a ^ b) & 1; });

  define("prmt.b32", [](u32 a, u32 b, u32 selector) { return permute_bytes(a, b, selector); });
  define("dp4a.s32.s32", [](u32 a, u32 b, u32 sum) -> u32 {
    return sum + i8(a) * i8(b) + i8(a >> 8) * i8(b >> 8) + i8(a >> 16) * i8(b >> 16) + i8(a >> 24) * i8(b >> 24);
  });
  define("dp2a.lo.s32.s32", [](u32 a, u32 b, u32 sum) -> u32 { return sum + i16(a) * i8(b) + i16(a >> 16) * i8(b >> 8); });
  define("shf.l.wrap.b32", [](u32 low, u32 high, u32 by) -> u32 { return (low | u64(high) << 32) << by % 32 >> 32; });
  define("shf.r.wrap.b32", [](u32 low, u32 high, u32 by) -> u32 { return (low | u64(high) << 32) >> by % 32; });
  define("bfi.b32", [](u32 field, u32 base, u8 start, u8 length) -> u32 {
    u32 shift = std::min<u32>(start, 32);
    u64 mask = ((u64(1) << std::min<u32>(length, 32)) - 1) << shift;
    return (u64(field) << shift & mask) | (base & ~mask);
  });
  define_handler("mad.lo.cc.u32", multiply_with_carry<false>);
  define_handler("madc.hi.u32", multiply_with_carry<true>);

  define("pack.v2.b32", [](u16 low, u16 high) { return low | u32(high) << 16; });
  define("pack.v2.b64", [](u32 low, u32 high) { return low | u64(high) << 32; });
  define_handler("unpack.v2.b32", unpack<u32, 2>);
  define_handler("unpack.v2.b64", unpack<u64, 2>);
}

// Float arithmetic and comparisons. The approximate instructions are near a card's results, but not equal to them.
#include "lanewise.h"

// Also defines the `.ftz` form, which flushes subnormal inputs and results to zero.
template <class Function, class Result, class... Arguments>
static void define_with_flushing(const std::string& name, Result (Function::*)(Arguments...) const) {
  define(name + ".f32", Function{});
  define(name + ".ftz.f32", [](Arguments... values) -> Result {
    Result result = Function{}(flush_subnormal(values)...);
    if constexpr (std::is_same_v<Result, float>) return flush_subnormal(result);
    return result;
  });
}

template <class Function>
static void define_f32(const std::string& name, Function) {
  define_with_flushing(name, &Function::operator());
}

// `Function` takes and returns float32. Its result must round to float16 as the exact one would.
template <class Function, class... Arguments>
static void define_f16_from(const std::string& name, float (Function::*)(Arguments...) const) {
  static constexpr auto one = [](auto... halves) { return to_float16(Function{}(from_float16(halves)...)); };
  define(name + ".f16", [](decltype(bits_of(Arguments{}))... values) { return one(values...); });
  define(name + ".f16x2", [](decltype(bits_of(Arguments{}))... pairs) { return one(pairs...) | one(pairs >> 16 ...) << 16; });
}

template <class Function>
static void define_f16(const std::string& name, Function) {
  define_f16_from(name, &Function::operator());
}

// sm_100 works on two float32 values in a 64-bit register.
template <class Function>
static void on_both_words(Warp& warp, const Instruction& instruction, Mask active) {
  Instruction high = instruction;
  for (i32& operand : high.operands) operand++;
  lanewise(Function{})(warp, instruction, active);
  lanewise(Function{})(warp, high, active);
}

template <class Function>
static void define_arithmetic(const std::string& name, Function) {
  using Float32 = decltype([](float a, float b) -> float { return Function{}(a, b); });
  define_f32(name, Float32{});
  define_f16(name, Float32{});  // float32 has over twice the bits, so rounding twice is harmless
  define(name + ".f64", [](double a, double b) -> double { return Function{}(a, b); });
  define_handler(name + ".f32x2", on_both_words<Float32>);
}

// `setp.f16x2` sets a predicate for each half.
template <class Test>
static void compare_pairs(Warp& warp, const Instruction& instruction, Mask active) {
  const Register a = *warp.source(instruction.operands[2]), b = *warp.source(instruction.operands[3]);
  for (int half = 0; half < 2; half++) {
    Register result;
    for (int lane = 0; lane < LANES; lane++) {
      result.lane[lane] = Test{}(from_float16(a.lane[lane] >> 16 * half), from_float16(b.lane[lane] >> 16 * half));
    }
    warp.set(instruction.operands[half], result, active);
  }
}

template <class Test>
static void define_comparison(const std::string& name, Test) {
  define_f32("setp." + name, [](float a, float b) -> u32 { return Test{}(a, b); });
  define("setp." + name + ".f64", [](double a, double b) -> u32 { return Test{}(a, b); });
  define("setp." + name + ".f16", [](u32 a, u32 b) -> u32 { return Test{}(from_float16(a), from_float16(b)); });
  define_handler("setp." + name + ".f16x2", compare_pairs<Test>);
}

// A card multiplies by a rounded reciprocal.
static float approximate_quotient(float a, float b) {
  u64 reciprocal = (std::bit_cast<u64>(1.0 / b) + (1 << 28)) >> 29 << 29;
  return a * std::bit_cast<double>(reciprocal);
}

void define_float_instructions() {
  define_arithmetic("add", [](auto a, auto b) { return a + b; });
  define_arithmetic("sub", [](auto a, auto b) { return a - b; });
  define_arithmetic("mul", [](auto a, auto b) { return a * b; });

  using Fma = decltype([](float a, float b, float c) { return std::fma(a, b, c); });
  define_f32("fma", Fma{});
  define_handler("fma.f32x2", on_both_words<Fma>);
  define_f16("fma", [](float a, float b, float c) { return sum_rounded_to_odd(a * b, c); });  // the product is exact
  define("fma.f64", [](double a, double b, double c) { return std::fma(a, b, c); });

  define_f32("neg", [](float a) { return -a; });
  define_f16("neg", [](float a) { return -a; });
  define_f32("abs", [](float a) { return std::fabs(a); });
  define_f16("abs", [](float a) { return std::fabs(a); });
  define_f32("copysign", [](float sign, float size) { return std::copysign(size, sign); });
  define_f32("max", [](float a, float b) { return maximum(a, b); });
  define_f16("max", [](float a, float b) { return maximum(a, b); });
  define_f32("min", [](float a, float b) { return minimum(a, b); });
  define_f16("min", [](float a, float b) { return minimum(a, b); });
  define_f32("max.NaN", [](float a, float b) { return a != a || b != b ? NAN : maximum(a, b); });
  define_f32("min.NaN", [](float a, float b) { return a != a || b != b ? NAN : minimum(a, b); });
  define_f32("max3", [](float a, float b, float c) { return maximum(maximum(a, b), c); });
  define_f32("min3", [](float a, float b, float c) { return minimum(minimum(a, b), c); });

  define_f32("div", [](float a, float b) { return a / b; });
  define_f32("div.full", [](float a, float b) { return approximate_quotient(a, b); });
  define_f32("div.approx", [](float a, float b) { return approximate_quotient(a, b); });
  for (std::string form : {"", ".approx"}) {
    define_f32("rcp" + form, [](float a) { return 1 / a; });
    define_f32("sqrt" + form, [](float a) { return std::sqrt(a); });
  }
  define_f32("rsqrt.approx", [](float a) -> float { return 1 / std::sqrt(double(a)); });
  define_f32("ex2.approx", [](float a) { return a < -150 ? 0 : std::exp2(a); });
  define_f32("lg2.approx", [](float a) { return std::log2(a); });

  define_comparison("eq", [](auto a, auto b) { return a == b; });
  define_comparison("ne", [](auto a, auto b) { return a < b || a > b; });
  define_comparison("lt", [](auto a, auto b) { return a < b; });
  define_comparison("le", [](auto a, auto b) { return a <= b; });
  define_comparison("gt", [](auto a, auto b) { return a > b; });
  define_comparison("ge", [](auto a, auto b) { return a >= b; });
  define_comparison("num", [](auto a, auto b) { return a == a && b == b; });
  // The rest also hold if an operand is NaN.
  define_comparison("equ", [](auto a, auto b) { return !(a < b || a > b); });
  define_comparison("neu", [](auto a, auto b) { return a != b; });
  define_comparison("ltu", [](auto a, auto b) { return !(a >= b); });
  define_comparison("leu", [](auto a, auto b) { return !(a > b); });
  define_comparison("gtu", [](auto a, auto b) { return !(a <= b); });
  define_comparison("geu", [](auto a, auto b) { return !(a < b); });
  define_comparison("nan", [](auto a, auto b) { return a != a || b != b; });
}

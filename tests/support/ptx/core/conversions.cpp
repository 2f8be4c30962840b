// The `cvt` instructions.
#include <limits>

#include "lanewise.h"

template <class From, class... To>
static void define_from_integer() {
  std::string from = "." + type_name<From>();
  (define("cvt." + type_name<To>() + from, [](From a) { return To(a); }), ...);
  define("cvt.f16" + from, [](From a) { return to_float16(a); });  // an integer that float32 rounds overflows anyway
}

template <class... From>
static void define_from_integers() {
  (define_from_integer<From, u8, i8, u16, i16, u32, i32, u64, i64, float, double>(), ...);
}

// NaN becomes zero, and other values saturate.
template <class To>
static To saturated(double whole) {
  using Limits = std::numeric_limits<To>;
  if (whole != whole) return 0;
  return whole >= double(Limits::max()) ? Limits::max() : whole <= double(Limits::min()) ? Limits::min() : To(whole);
}

template <class Round, class To>
static void define_to_integer(const std::string& mode) {
  std::string to = "." + type_name<To>();
  define("cvt." + mode + to + ".f32", [](float a) { return saturated<To>(Round{}(a)); });
  define("cvt." + mode + ".ftz" + to + ".f32", [](float a) { return saturated<To>(Round{}(flush_subnormal(a))); });
}

template <class Round>
static void define_rounding(const std::string& mode, Round) {
  define("cvt." + mode + ".f32.f32", [](float a) { return Round{}(a); });
  define("cvt." + mode + ".ftz.f32.f32", [](float a) { return Round{}(flush_subnormal(a)); });
  define("cvt." + mode + ".f64.f64", [](double a) { return Round{}(a); });
  define_to_integer<Round, i16>(mode);
  define_to_integer<Round, i32>(mode);
  define_to_integer<Round, u32>(mode);
  define_to_integer<Round, i64>(mode);
  define_to_integer<Round, u64>(mode);
}

void define_conversions() {
  define_from_integers<u8, i8, u16, i16, u32, i32, u64, i64>();

  define_rounding("rni", [](auto a) { return std::nearbyint(a); });
  define_rounding("rzi", [](auto a) { return std::trunc(a); });
  define_rounding("rmi", [](auto a) { return std::floor(a); });
  define_rounding("rpi", [](auto a) { return std::ceil(a); });

  define("cvt.f64.f32", [](float a) -> double { return a; });
  define("cvt.f32.f64", [](double a) -> float { return a; });
  define("cvt.f32.f16", [](u32 a) { return from_float16(a); });
  define("cvt.f32.bf16", [](u32 a) { return from_bfloat16(a); });
  define("cvt.f16.f32", [](float a) { return to_float16(a); });
  define("cvt.bf16.f32", [](float a) { return to_bfloat16(a); });
  define("cvt.f16x2.f32", [](float high, float low) { return to_float16(high) << 16 | to_float16(low); });
  define("cvt.bf16x2.f32", [](float high, float low) { return to_bfloat16(high) << 16 | to_bfloat16(low); });
  define("cvt.sat.f32.f32", [](float a) { return a > 0 ? std::min(a, 1.0f) : 0.0f; });
}

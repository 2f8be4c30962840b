// Float rules that C++ lacks. They use only integer and float32 operations, which vectorize on any processor.
#pragma once
#include <bit>
#include <cmath>

#include "launch.h"

inline u32 bits_of(float x) { return std::bit_cast<u32>(x); }
inline float float_of(u32 bits) { return std::bit_cast<float>(bits); }

// Each takes the low 16 bits.
inline float from_bfloat16(u32 bits) { return float_of(bits << 16); }

inline float from_float16(u32 bits) {
  u32 sign = (bits & 0x8000) << 16, size = bits & 0x7FFF;
  u32 normal = (size << 13) + (size >= 0x7C00 ? 224 << 23 : 112 << 23);
  u32 subnormal = bits_of(float(i32(size)) * 0x1p-24f);
  return float_of(sign | (size < 0x400 ? subnormal : normal));
}

// These round to nearest, with ties to even.
inline u32 to_bfloat16(float x) {
  u32 bits = bits_of(x);
  return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

inline u32 to_float16(float x) {
  u32 sign = bits_of(x) >> 16 & 0x8000, size = bits_of(x) & 0x7FFFFFFF;
  u32 normal = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  u32 subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);  // the last bit of 0.5 is worth 2^-24
  u32 rounded = size < 113 << 23 ? subnormal : normal < 0x7C00 ? normal : 0x7C00;
  return size > 0x7F800000 ? 0x7FFF : sign | rounded;
}

// `a + b` with its last bit set if it is inexact. Rounding that to 16 bits gives what one rounding would.
inline float sum_rounded_to_odd(float a, float b) {
  float sum = a + b, b_part = sum - a;
  float error = (a - (sum - b_part)) + (b - b_part);
  u32 is_inexact = std::fabs(error) > 0;
  u32 is_too_large = is_inexact & (bits_of(error) ^ bits_of(sum)) >> 31;
  return float_of((bits_of(sum) - is_too_large) | is_inexact);
}

inline float flush_subnormal(float x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

// A NaN loses to a number, and +0 is above -0.
inline float maximum(float a, float b) {
  float larger = a > b || b != b ? a : b;
  return a == b ? float_of(bits_of(a) & bits_of(b)) : larger;
}

inline float minimum(float a, float b) { return -maximum(-a, -b); }

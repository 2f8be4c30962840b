// Turns a function of one lane's values into an instruction. The function's types say how its operands are read.
#pragma once
#include <type_traits>
#include <utility>

#include "floats.h"
#include "warp.h"

// PTX's name for a type.
template <class T>
std::string type_name() {
  const char* kind = std::is_floating_point_v<T> ? "f" : std::is_signed_v<T> ? "s" : "u";
  return kind + std::to_string(8 * sizeof(T));
}

template <class T>
inline T read_lane(const Register* source, int lane) {
  if constexpr (sizeof(T) == 8) return std::bit_cast<T>(source[0].lane[lane] | u64(source[1].lane[lane]) << 32);
  else if constexpr (std::is_same_v<T, float>) return float_of(source->lane[lane]);
  else return T(source->lane[lane]);
}

template <class T>
inline void write_lane(Register* target, int lane, T value) {
  if constexpr (sizeof(T) == 8) {
    target[0].lane[lane] = std::bit_cast<u64>(value);
    target[1].lane[lane] = std::bit_cast<u64>(value) >> 32;
  } else if constexpr (std::is_same_v<T, float>) {
    target->lane[lane] = value != value ? 0x7FFFFFFF : bits_of(value);  // a card has only this NaN
  } else {
    target->lane[lane] = value;
  }
}

template <class Function, class Result, class... Arguments>
Handler lanewise_handler(Result (Function::*)(Arguments...) const) {
  return [](Warp& warp, const Instruction& instruction, Mask active) {
    [&]<size_t... INDEX>(std::index_sequence<INDEX...>) {
      const Register* sources[] = {warp.source(instruction.operands[1 + INDEX])...};
      Register result[2];
      for (int lane = 0; lane < LANES; lane++) {
        write_lane<Result>(result, lane, Function{}(read_lane<Arguments>(sources[INDEX], lane)...));
      }
      warp.set(instruction.operands[0], result[0], active);
      if (sizeof(Result) == 8) warp.set(instruction.operands[0] + 1, result[1], active);
    }(std::index_sequence_for<Arguments...>{});
  };
}

// The instruction's first operand gets the result. A predicate is a `u32` that holds 0 or 1.
template <class Function>
Handler lanewise(Function) {
  return lanewise_handler(&Function::operator());
}

template <class Function>
void define(const std::string& name, Function function) {
  define_handler(name, lanewise(function));
}

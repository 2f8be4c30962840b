// The state that an instruction works on, and the table in which each file lists the instructions that it implements.
#pragma once
#include <bit>
#include <deque>
#include <string>
#include <vector>

#include "global_memory.h"
#include "launch.h"
#include "shared_memory.h"

// One `cp.async` instruction that has not been waited for.
struct Copy {
  Register addresses;
  Mask lanes;
  int size;
};

struct Warp {
  static constexpr int LOCAL_BYTES = 64;  // for each thread. Only the math library's sin and cos use any.

  int id;
  Register* registers;
  const Launch& launch;
  GlobalMemory& global;
  SharedMemory& shared;
  bool has_waited_for_grid = false;
  std::vector<Copy> uncommitted_copies;
  std::deque<std::vector<Copy>> copy_groups;
  u8 local[LANES][LOCAL_BYTES];

  const Register* source(i32 operand) const { return (operand < 0 ? launch.constants_end : registers) + operand; }

  void set(i32 operand, const Register& values, Mask active) {
    Register& target = registers[operand];
    if (active == ALL_LANES) {
      target = values;
      return;
    }
    for (int lane = 0; lane < LANES; lane++) target.lane[lane] = active >> lane & 1 ? values.lane[lane] : target.lane[lane];
  }
};

template <class Body>
inline void for_each_lane(Mask lanes, Body body) {
  for (; lanes; lanes &= lanes - 1) body(std::countr_zero(lanes));
}

// `name` is the opcode as `opcodes.py` spells it.
void define_handler(const std::string& name, Handler handler);

void define_integer_instructions();
void define_float_instructions();
void define_conversions();
void define_memory_instructions();
void define_warp_instructions();
void define_matrix_instructions();

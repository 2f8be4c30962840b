// What Python hands to the core. `library.py` declares the same layouts.
#pragma once
#include <cstdint>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;

using Mask = u32;  // one bit for each lane of a warp
constexpr int LANES = 32;
constexpr Mask ALL_LANES = ~0u;

struct Warp;
struct Instruction;
using Handler = void (*)(Warp&, const Instruction&, Mask active);

enum Flag : u32 {
  GUARDED = 1,
  GUARD_NEGATED = 2,
  WARP_WIDE = 4,  // lanes that have diverged must meet before it
  BRANCH = 8,
  EXIT = 16,
  BARRIER = 32,
  MULTIPLY_ADD = 64,  // a step of a dot product, on tensor cores, with `dp4a` or in float32
  READ_ONLY = 128,    // `ld.global.nc`
  ACQUIRE = 256,
  RELEASE = 512,
};

// An operand is the number of a register. A negative one counts back from the end of the program's constants.
struct Instruction {
  Handler handler;
  u32 flags;
  i32 guard;
  i32 immediate;  // an address's offset, a branch's target, or a count
  i32 operands[15];
};

// A register has one 32-bit word for each lane. A 64-bit register is two in a row, with the low words first.
struct alignas(64) Register {
  u32 lane[LANES];
};

// The first registers of every warp. `registers.py` lists them in the same order.
enum SpecialRegister { DISCARDED, CARRY, THREAD_ID, LANE_ID, BLOCK_ID, GRID_SIZE = BLOCK_ID + 3 };

struct Range {
  u64 start, end;
};

struct Launch {
  const Instruction* code;
  const Register* constants_end;
  const u8* parameters;
  const Range* ranges;  // the global memory that the kernel may touch
  i64 range_count;
  i64 registers;
  i64 shared_bytes;
  i64 warps;
  i64 grid[3];
  i64 starts_early;      // whether it uses programmatic dependent launch
  i64 products_per_sum;  // how many products a tensor core adds before it rounds
};

struct Outcome {
  const char* fault;  // null if there was none
  i64 instruction;    // where the fault was
  i64 block;
  i64 multiplying_blocks;  // how many blocks reached a dot product
};

// The first fault ends a launch.
struct Fault {
  const char* what;
};

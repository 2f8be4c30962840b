// The tensor cores, and the instructions that move their operands.
//
// A register holds an 8 x 8 matrix of 16-bit values. Read through the lanes in order, they come row by row.
#include "lanewise.h"

using Cells = u16[8][8];

static void transpose(Cells& cells) {
  Cells copy;
  for (int cell = 0; cell < 64; cell++) copy[cell / 8][cell % 8] = cells[cell % 8][cell / 8];
  memcpy(cells, copy, sizeof cells);
}

// In the first operand, lanes 8m to 8m + 7 hold the addresses of matrix m's rows.
template <int COUNT, bool IS_TRANSPOSED>
static void load_matrices(Warp& warp, const Instruction& instruction, Mask) {
  const Register addresses = *warp.source(instruction.operands[0]);
  for (int matrix = 0; matrix < COUNT; matrix++) {
    Cells cells;
    for (int row = 0; row < 8; row++) {
      memcpy(cells[row], warp.shared.read<16>(warp.id, addresses.lane[8 * matrix + row] + instruction.immediate), 16);
    }
    if (IS_TRANSPOSED) transpose(cells);
    memcpy(&warp.registers[instruction.operands[1 + matrix]], cells, sizeof cells);
  }
}

template <int COUNT, bool IS_TRANSPOSED>
static void store_matrices(Warp& warp, const Instruction& instruction, Mask) {
  const Register* addresses = warp.source(instruction.operands[0]);
  for (int matrix = 0; matrix < COUNT; matrix++) {
    Cells cells;
    memcpy(cells, warp.source(instruction.operands[1 + matrix]), sizeof cells);
    if (IS_TRANSPOSED) transpose(cells);
    for (int row = 0; row < 8; row++) {
      u32 address = addresses->lane[8 * matrix + row] + instruction.immediate;
      warp.shared.write<16>(warp.id, address, reinterpret_cast<const u8*>(cells[row]));
    }
  }
}

// From sm_100: a matrix of 16 x 16 bytes is transposed into two registers.
template <int COUNT>
static void load_byte_matrices(Warp& warp, const Instruction& instruction, Mask) {
  const Register addresses = *warp.source(instruction.operands[0]);
  for (int matrix = 0; matrix < COUNT; matrix++) {
    u8 columns[16][16];
    for (int row = 0; row < 16; row++) {
      const u8* bytes = warp.shared.read<16>(warp.id, addresses.lane[16 * matrix + row] + instruction.immediate);
      for (int column = 0; column < 16; column++) columns[column][row] = bytes[column];
    }
    for (int half = 0; half < 2; half++) {
      memcpy(&warp.registers[instruction.operands[1 + 2 * matrix + half]], columns[8 * half], sizeof(Register));
    }
  }
}

static void widen(const Cells& cells, double* numbers) {
  u16 halves[64];
  memcpy(halves, cells, sizeof halves);
  for (int cell = 0; cell < 64; cell++) numbers[cell] = from_float16(halves[cell]);
}

// `d = a b + c` for a of 16 x 16 float16. The operands are four registers of d, four of a, two of b and four of c.
//
// Like a tensor core, this adds several exact products to the sum at once, and then rounds toward zero. The bits are
// not a card's. They do change, as a card's would, if other products come to share a sum.
static void multiply_matrices(Warp& warp, const Instruction& instruction, Mask) {
  using Row = double __attribute__((vector_size(64)));
  using RowBits = u64 __attribute__((vector_size(64)));
  auto operand = [&](int index) { return warp.source(instruction.operands[index]); };
  double a[4][64], sums[2][64];
  Row b[16];
  for (int index = 0; index < 6; index++) {
    Cells cells;
    memcpy(cells, operand(4 + index), sizeof cells);
    if (index >= 4) transpose(cells);  // b is stored by columns
    widen(cells, index < 4 ? a[index] : reinterpret_cast<double*>(b + 8 * (index - 4)));
  }
  for (int half = 0; half < 2; half++) {
    const Register *even = operand(10 + 2 * half), *odd = operand(11 + 2 * half);
    for (int lane = 0; lane < LANES; lane++) {
      sums[half][2 * lane] = read_lane<float>(even, lane);
      sums[half][2 * lane + 1] = read_lane<float>(odd, lane);
    }
  }
  for (int half = 0; half < 2; half++) {
    Row rows[8];
    memcpy(rows, sums[half], sizeof rows);
    for (int first = 0; first < 16; first += 8) {
      const double* left = a[half + first / 4];
      for (int k = 0; k < 8; k++) {
#pragma GCC unroll 8
        for (int row = 0; row < 8; row++) rows[row] += left[8 * row + k] * b[first + k];
      }
      if ((first + 8) % warp.launch.products_per_sum == 0) {
        for (Row& row : rows) row = Row(RowBits(row) >> 29 << 29);
      }
    }
    memcpy(sums[half], rows, sizeof rows);
    Register even, odd;
    for (int lane = 0; lane < LANES; lane++) {
      write_lane<float>(&even, lane, sums[half][2 * lane]);
      write_lane<float>(&odd, lane, sums[half][2 * lane + 1]);
    }
    warp.registers[instruction.operands[2 * half]] = even;
    warp.registers[instruction.operands[2 * half + 1]] = odd;
  }
}

// `d = a b + c` in integers, for a of 16 x (16 DEPTH) signed bytes. A register holds an 8 x 16 matrix of them.
// The operands are four registers of d, 2 DEPTH of a, DEPTH of b and four of c.
template <int DEPTH>
static void multiply_byte_matrices(Warp& warp, const Instruction& instruction, Mask) {
  auto operand = [&](int index) { return warp.source(instruction.operands[index]); };
  i16 a[16][16 * DEPTH], b[8][16 * DEPTH];  // b is stored by columns
  auto widen_rows = [](const Register* source, i16(*rows)[16 * DEPTH], int first) {
    const i8* bytes = reinterpret_cast<const i8*>(source);
    for (int row = 0; row < 8; row++) std::copy_n(bytes + 16 * row, 16, rows[row] + first);
  };
  for (int part = 0; part < DEPTH; part++) {
    widen_rows(operand(4 + 2 * part), a, 16 * part);
    widen_rows(operand(5 + 2 * part), a + 8, 16 * part);
    widen_rows(operand(4 + 2 * DEPTH + part), b, 16 * part);
  }
  Register sums[4];
  for (int index = 0; index < 4; index++) {
    for (int lane = 0; lane < LANES; lane++) {
      const i16 *row = a[index / 2 * 8 + lane / 4], *column = b[lane % 4 * 2 + index % 2];
      i32 sum = 0;
      for (int k = 0; k < 16 * DEPTH; k++) sum += row[k] * column[k];
      sums[index].lane[lane] = operand(4 + 3 * DEPTH + index)->lane[lane] + sum;
    }
  }
  for (int index = 0; index < 4; index++) warp.registers[instruction.operands[index]] = sums[index];
}

template <int COUNT>
static void define_moves() {
  std::string shape = "matrix.m8n8.x" + std::to_string(COUNT);
  define_handler("ld" + shape + ".shared.b16", load_matrices<COUNT, false>);
  define_handler("ld" + shape + ".trans.shared.b16", load_matrices<COUNT, true>);
  define_handler("st" + shape + ".shared.b16", store_matrices<COUNT, false>);
  define_handler("st" + shape + ".trans.shared.b16", store_matrices<COUNT, true>);
}

void define_matrix_instructions() {
  define_moves<1>();
  define_moves<2>();
  define_moves<4>();
  define_handler("ldmatrix.m16n16.x1.trans.shared.b8", load_byte_matrices<1>);
  define_handler("ldmatrix.m16n16.x2.trans.shared.b8", load_byte_matrices<2>);
  define_handler("mma.m16n8k16.row.col.f32.f16.f16.f32", multiply_matrices);
  define_handler("mma.m16n8k16.row.col.s32.s8.s8.s32", multiply_byte_matrices<1>);
  define_handler("mma.m16n8k32.row.col.s32.s8.s8.s32", multiply_byte_matrices<2>);
}

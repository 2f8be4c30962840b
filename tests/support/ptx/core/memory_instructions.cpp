// Loads, stores, atomics and asynchronous copies. The address is always the first operand.
#include "lanewise.h"

enum class Space { GLOBAL, SHARED, LOCAL };

template <Space SPACE>
static u64 address_in(const Register* base, i32 offset, int lane) {
  if constexpr (SPACE == Space::GLOBAL) return read_lane<u64>(base, lane) + offset;
  return u32(base->lane[lane] + offset);
}

static void check_grid_wait(const Warp& warp) {
  if (warp.launch.starts_early && !warp.has_waited_for_grid) throw Fault{"an access before griddepcontrol.wait"};
}

static u8* local_bytes(Warp& warp, int lane, u64 address, int size) {
  if (address + size > Warp::LOCAL_BYTES) throw Fault{"an access out of bounds"};
  return warp.local[lane] + address;
}

// The operands after the address get COUNT consecutive values.
template <Space SPACE, class T, int COUNT>
static void load(Warp& warp, const Instruction& instruction, Mask active) {
  constexpr int SIZE = sizeof(T) * COUNT;
  if (SPACE == Space::GLOBAL) check_grid_wait(warp);
  const Register* base = warp.source(instruction.operands[0]);
  Register results[COUNT][2];
  const u8* bytes = nullptr;
  u64 checked = 0;
  for_each_lane(active, [&](int lane) {
    u64 address = address_in<SPACE>(base, instruction.immediate, lane);
    if (SPACE == Space::LOCAL) {
      bytes = local_bytes(warp, lane, address, SIZE);
    } else if (!bytes || address != checked) {  // often all lanes read one address
      if (SPACE == Space::SHARED) bytes = warp.shared.read<SIZE>(warp.id, address);
      if (SPACE == Space::GLOBAL) bytes = warp.global.read<SIZE>(warp.id, address, instruction.flags & READ_ONLY);
      checked = address;
    }
    T values[COUNT];
    memcpy(values, bytes, SIZE);
    for (int i = 0; i < COUNT; i++) write_lane(results[i], lane, values[i]);
  });
  for (int i = 0; i < COUNT; i++) {
    warp.set(instruction.operands[1 + i], results[i][0], active);
    if (sizeof(T) == 8) warp.set(instruction.operands[1 + i] + 1, results[i][1], active);
  }
}

template <Space SPACE, class T, int COUNT>
static void store(Warp& warp, const Instruction& instruction, Mask active) {
  constexpr int SIZE = sizeof(T) * COUNT;
  if (SPACE == Space::GLOBAL) check_grid_wait(warp);
  const Register* base = warp.source(instruction.operands[0]);
  const Register* sources[COUNT];
  for (int i = 0; i < COUNT; i++) sources[i] = warp.source(instruction.operands[1 + i]);
  for_each_lane(active, [&](int lane) {
    T values[COUNT];
    for (int i = 0; i < COUNT; i++) values[i] = read_lane<T>(sources[i], lane);
    const u8* bytes = reinterpret_cast<const u8*>(values);
    u64 address = address_in<SPACE>(base, instruction.immediate, lane);
    if (SPACE == Space::GLOBAL) warp.global.write<SIZE>(warp.id, address, bytes);
    if (SPACE == Space::SHARED) warp.shared.write<SIZE>(warp.id, address, bytes);
    if (SPACE == Space::LOCAL) memcpy(local_bytes(warp, lane, address, SIZE), bytes, SIZE);
  });
}

// Every lane names the same parameter.
template <class T>
static void load_parameter(Warp& warp, const Instruction& instruction, Mask active) {
  T value;
  memcpy(&value, warp.launch.parameters + warp.source(instruction.operands[0])->lane[0] + instruction.immediate, sizeof value);
  Register result[2];
  for (int lane = 0; lane < LANES; lane++) write_lane(result, lane, value);
  warp.set(instruction.operands[1], result[0], active);
  if (sizeof(T) == 8) warp.set(instruction.operands[1] + 1, result[1], active);
}

template <Space SPACE, class T, int COUNT>
static void define_access(const std::string& space) {
  std::string shape = (COUNT > 1 ? ".v" + std::to_string(COUNT) : "") + "." + type_name<T>();
  define_handler("ld." + space + shape, load<SPACE, T, COUNT>);
  if constexpr (std::is_unsigned_v<T>) define_handler("st." + space + shape, store<SPACE, T, COUNT>);
}

template <Space SPACE, class... T>
static void define_vectors(const std::string& space) {
  (define_access<SPACE, T, 1>(space), ...);
  (define_access<SPACE, T, 2>(space), ...);
  (define_access<SPACE, T, 4>(space), ...);
}

template <Space SPACE>
static void define_space(const std::string& space) {
  define_vectors<SPACE, u8, u16, u32, u64>(space);
  define_access<SPACE, i8, 1>(space);
  define_access<SPACE, i16, 1>(space);
  define_access<SPACE, i32, 1>(space);
}

static void atomic_add(Warp& warp, const Instruction& instruction, Mask active) {
  check_grid_wait(warp);
  for_each_lane(active, [&](int lane) {
    u64 address = address_in<Space::GLOBAL>(warp.source(instruction.operands[0]), instruction.immediate, lane);
    u32& word = warp.global.atomic_word(warp.id, address, instruction.flags);
    u32 addend = warp.source(instruction.operands[2])->lane[lane];
    warp.registers[instruction.operands[1]].lane[lane] = std::exchange(word, word + addend);
  });
}

// The operands are the target, the source, the source's offset, and how many bytes to read. The rest become zero.
template <int SIZE>
static void start_copy(Warp& warp, const Instruction& instruction, Mask active) {
  check_grid_wait(warp);
  auto operand = [&](int index) { return warp.source(instruction.operands[index]); };
  Copy& copy = warp.uncommitted_copies.emplace_back(Copy{{}, active, SIZE});
  for_each_lane(active, [&](int lane) {
    static constexpr u8 ZEROS[SIZE] = {};
    const u8* bytes = ZEROS;
    if (u32 wanted = operand(3)->lane[lane]) {
      if (wanted != SIZE) throw Fault{"a partial cp.async, which is not implemented"};
      bytes = warp.global.read<SIZE>(warp.id, address_in<Space::GLOBAL>(operand(1), operand(2)->lane[0], lane), false);
    }
    copy.addresses.lane[lane] = address_in<Space::SHARED>(operand(0), instruction.immediate, lane);
    warp.shared.start_copy<SIZE>(warp.id, copy.addresses.lane[lane], bytes);
  });
}

static void commit_copies(Warp& warp, const Instruction&, Mask) {
  warp.copy_groups.push_back(std::exchange(warp.uncommitted_copies, {}));
}

// The operand says how many of the newest groups may stay in flight.
static void wait_for_copies(Warp& warp, const Instruction& instruction, Mask) {
  for (u32 spared = warp.source(instruction.operands[0])->lane[0]; warp.copy_groups.size() > spared;) {
    for (const Copy& copy : warp.copy_groups.front()) {
      for_each_lane(copy.lanes, [&](int lane) { warp.shared.finish_copy(warp.id, copy.addresses.lane[lane], copy.size); });
    }
    warp.copy_groups.pop_front();
  }
}

void define_memory_instructions() {
  define_space<Space::GLOBAL>("global");
  define_space<Space::SHARED>("shared");
  define_access<Space::GLOBAL, u32, 8>("global");
  define_access<Space::LOCAL, u32, 1>("local");
  define_handler("ld.param.u32", load_parameter<u32>);
  define_handler("ld.param.s32", load_parameter<u32>);
  define_handler("ld.param.u64", load_parameter<u64>);
  define_handler("ld.param.u16", load_parameter<u16>);
  define_handler("ld.param.u8", load_parameter<u8>);
  define_handler("atom.global.add.u32", atomic_add);
  define_handler("cp.async.4", start_copy<4>);
  define_handler("cp.async.8", start_copy<8>);
  define_handler("cp.async.16", start_copy<16>);
  define_handler("cp.async.commit_group", commit_copies);
  define_handler("cp.async.wait_group", wait_for_copies);
  define_handler("griddepcontrol.wait", [](Warp& warp, const Instruction&, Mask) { warp.has_waited_for_grid = true; });
}

// Instructions that pass values between the lanes of a warp.
#include "lanewise.h"

enum class Shuffle { INDEX, UP, DOWN, BUTTERFLY };

// The operands are the result, the value, a lane or a distance, and the bounds of the lane's segment.
template <Shuffle MODE>
static void shuffle(Warp& warp, const Instruction& instruction, Mask active) {
  auto operand = [&](int index) { return warp.source(instruction.operands[index])->lane; };
  const u32 *values = operand(1), *steps = operand(2), *bounds = operand(3);
  Register sources, result;
  for (int lane = 0; lane < LANES; lane++) {
    int step = steps[lane] & 31, segment = bounds[lane] >> 8 & 31;
    int first = lane & segment, limit = first | (bounds[lane] & 31 & ~segment);
    int from = first | (step & ~segment);
    if (MODE == Shuffle::UP) from = lane - step;
    if (MODE == Shuffle::DOWN) from = lane + step;
    if (MODE == Shuffle::BUTTERFLY) from = lane ^ step;
    bool is_inside = MODE == Shuffle::UP ? from >= limit : from <= limit;
    sources.lane[lane] = is_inside ? from : lane;
  }
  for (int lane = 0; lane < LANES; lane++) result.lane[lane] = values[sources.lane[lane]];
  warp.set(instruction.operands[0], result, active);
}

// The operands are the result, the value, and the lanes that take part with this one.
template <class T, class Combine>
static void reduce(Warp& warp, const Instruction& instruction, Mask active) {
  const Register *values = warp.source(instruction.operands[1]), *members = warp.source(instruction.operands[2]);
  Register result;
  Mask reduced = 0;
  T total{};
  for_each_lane(active, [&](int lane) {
    if (members->lane[lane] != reduced) {
      reduced = members->lane[lane];
      total = read_lane<T>(values, lane);
      for_each_lane(reduced & ~(1u << lane), [&](int other) { total = Combine{}(total, read_lane<T>(values, other)); });
    }
    write_lane(&result, lane, total);
  });
  warp.set(instruction.operands[0], result, active);
}

template <class T, class Combine>
static void define_reduction(const std::string& name, Combine) {
  define_handler("redux." + name, reduce<T, Combine>);
}

void define_warp_instructions() {
  define_handler("shfl.idx.b32", shuffle<Shuffle::INDEX>);
  define_handler("shfl.up.b32", shuffle<Shuffle::UP>);
  define_handler("shfl.down.b32", shuffle<Shuffle::DOWN>);
  define_handler("shfl.bfly.b32", shuffle<Shuffle::BUTTERFLY>);

  auto least = [](auto a, auto b) { return std::min(a, b); };
  auto most = [](auto a, auto b) { return std::max(a, b); };
  define_reduction<i32>("min.s32", least);
  define_reduction<u32>("min.u32", least);
  define_reduction<i32>("max.s32", most);
  define_reduction<u32>("max.u32", most);
  define_reduction<float>("min.f32", [](float a, float b) { return minimum(a, b); });
  define_reduction<float>("max.f32", [](float a, float b) { return maximum(a, b); });
  define_reduction<u32>("add.s32", std::plus<u32>{});
  define_reduction<u32>("add.u32", std::plus<u32>{});
  define_reduction<u32>("and.b32", std::bit_and<u32>{});
  define_reduction<u32>("or.b32", std::bit_or<u32>{});
  define_reduction<u32>("xor.b32", std::bit_xor<u32>{});
}

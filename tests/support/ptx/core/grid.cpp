// Runs a launch. Blocks run one after another, and each warp runs alone until its next barrier.
// Both come in a shuffled order, so a result that depends on the order changes from launch to launch.
#include <numeric>
#include <random>

#include "warp.h"

namespace {

constexpr int FINISHED = -1;
constexpr Fault DIVERGENT = {"a barrier or a warp-wide instruction that not all threads reach"};

Mask lanes_that_run(const Warp& warp, const Instruction& instruction, Mask lanes) {
  if (!(instruction.flags & GUARDED)) return lanes;
  const u32* predicate = warp.source(instruction.guard)->lane;
  Mask truth = 0;
  for (int lane = 0; lane < LANES; lane++) truth |= (predicate[lane] & 1) << lane;
  return lanes & (instruction.flags & GUARD_NEGATED ? ~truth : truth);
}

class Grid {
 public:
  Grid(const Launch& launch, u64 seed, Outcome& outcome)
      : launch_(launch), outcome_(outcome), random_(seed), global_(launch), shared_(launch.shared_bytes) {
    if (launch.warps > SharedMemory::MOST_WARPS) throw Fault{"more warps than the race checks can follow"};
    static std::vector<Register> register_file;  // As on a card, it keeps what earlier launches left.
    register_file.resize(std::max<size_t>(register_file.size(), launch.warps * launch.registers));
    for (int id = 0; id < launch.warps; id++) {
      Register* registers = &register_file[id * launch.registers];
      std::iota(registers[THREAD_ID].lane, registers[THREAD_ID].lane + LANES, id * LANES);
      std::iota(registers[LANE_ID].lane, registers[LANE_ID].lane + LANES, 0);
      for (int axis = 0; axis < 3; axis++) std::fill_n(registers[GRID_SIZE + axis].lane, LANES, launch.grid[axis]);
      warps_.push_back(Warp{id, registers, launch, global_, shared_});
      warp_order_.push_back(id);
    }
    paths_.resize(launch.warps);
  }

  void run() {
    std::vector<i64> blocks(launch_.grid[0] * launch_.grid[1] * launch_.grid[2]);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), random_);
    for (i64 block : blocks) run_block(block);
  }

 private:
  // The lanes of a warp, by the instruction that they run next.
  using Paths = std::map<int, Mask>;

  void run_block(i64 block) {
    outcome_.block = block;
    global_.start_block();
    shared_.start_block();
    flags_seen_ = 0;
    const i64* grid = launch_.grid;
    const i64 place[] = {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]};
    for (Warp& warp : warps_) {
      for (int axis = 0; axis < 3; axis++) std::fill_n(warp.registers[BLOCK_ID + axis].lane, LANES, place[axis]);
      warp.has_waited_for_grid = false;
      warp.uncommitted_copies.clear();
      warp.copy_groups.clear();
      paths_[warp.id] = {{0, ALL_LANES}};
    }
    for (int barrier = 0; barrier != FINISHED;) {
      std::shuffle(warp_order_.begin(), warp_order_.end(), random_);
      for (int id : warp_order_) {
        int reached = run_to_barrier(warps_[id], paths_[id]);
        if (id != warp_order_[0] && reached != barrier) throw DIVERGENT;
        barrier = reached;
      }
      global_.pass_barrier();
      shared_.pass_barrier();
    }
    outcome_.multiplying_blocks += bool(flags_seen_ & MULTIPLY_ADD);
  }

  // Of lanes that have diverged, those at the lowest address go first. So they meet the others again.
  int run_to_barrier(Warp& warp, Paths& paths) {
    const Instruction* code = launch_.code;
    while (!paths.empty()) {
      bool is_whole = paths.size() == 1;
      auto can_run = [&](auto path) { return is_whole || !(code[path.first].flags & WARP_WIDE); };
      auto path = std::find_if(paths.begin(), paths.end(), can_run);
      if (path == paths.end()) throw DIVERGENT;
      int at = path->first;
      Mask lanes = path->second;
      paths.erase(path);
      for (bool goes_on = true; goes_on; goes_on = is_whole) {
        const Instruction& instruction = code[outcome_.instruction = at++];
        Mask active = lanes_that_run(warp, instruction, lanes);
        if (!active) continue;
        flags_seen_ |= instruction.flags;
        if (instruction.flags & WARP_WIDE && active != ALL_LANES) throw DIVERGENT;
        if (instruction.handler) {
          instruction.handler(warp, instruction, active);
        } else if (instruction.flags & BARRIER) {
          paths[at] = lanes;
          return at;
        } else if (instruction.flags & BRANCH && active == lanes) {
          at = instruction.immediate;
        } else if (instruction.flags & (BRANCH | EXIT)) {
          if (instruction.flags & BRANCH) paths[instruction.immediate] |= active;
          lanes &= ~active;
          break;
        }
      }
      if (lanes) paths[at] |= lanes;
    }
    return FINISHED;
  }

  const Launch& launch_;
  Outcome& outcome_;
  std::minstd_rand random_;
  GlobalMemory global_;
  SharedMemory shared_;
  std::vector<Warp> warps_;
  std::vector<Paths> paths_;
  std::vector<int> warp_order_;
  u32 flags_seen_ = 0;  // of all the instructions that the block has run
};

}  // namespace

extern "C" void run_launch(const Launch* launch, u64 seed, Outcome* outcome) {
  *outcome = {};
  try {
    Grid(*launch, seed, *outcome).run();
  } catch (const Fault& fault) {
    outcome->fault = fault.what;
  }
}

// Checks each access to global memory for its bounds, its alignment and races.
//
// Time is counted in epochs. A new epoch starts with each block and after each barrier. Each byte remembers the epoch
// and the warp of its last store and its last load. Two warps of a block race if they touch a byte in one epoch.
// Two blocks race unless a release by the first, and then an acquire by the second, lie between their accesses.
#pragma once
#include <algorithm>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "launch.h"

// What a warp may rely on: for each earlier block, by its first epoch, the end of its epochs that are visible.
class VectorClock {
 public:
  void add(u32 first_epoch, u32 end_epoch) { ends_[first_epoch] = std::max(ends_[first_epoch], end_epoch); }

  void join(const VectorClock& other) {
    for (auto [first, end] : other.ends_) add(first, end);
  }

  bool covers(u32 epoch) const {
    auto after = ends_.upper_bound(epoch);
    return after != ends_.begin() && epoch < std::prev(after)->second;
  }

 private:
  std::map<u32, u32> ends_;
};

class GlobalMemory {
 public:
  explicit GlobalMemory(const Launch& launch) : launch_(launch), acquired_(launch.warps) {
    if (pages_.size() > MOST_PAGES || epoch_ > LAST_EPOCH) {
      pages_.clear();
      epoch_ = 0;
    }
    launch_start_ = ++epoch_;
  }

  void start_block() {
    block_start_ = ++epoch_;
    visible_ = {};
  }

  // What one warp has acquired, the whole block can rely on after a barrier.
  void pass_barrier() {
    epoch_++;
    for (VectorClock& clock : acquired_) {
      visible_.join(clock);
      clock = {};
    }
  }

  template <int SIZE>
  const u8* read(int warp, u64 address, bool is_read_only) {
    check_place(address, SIZE);
    if (Page* page = find_page(address)) {
      const Stamp* stores = page->stores + address % PAGE_BYTES;
      Stamp* loads = page->loads + address % PAGE_BYTES;
      if (any_in_this_launch<SIZE>(stores)) {
        if (is_read_only) throw Fault{"a read-only load of memory that the kernel writes"};
        for (int i = 0; i < SIZE; i++) check_order(warp, stores[i]);
      }
      const Stamp own = stamp(warp), several = stamp(SEVERAL_WARPS);
      for (int i = 0; i < SIZE; i++) loads[i] = (loads[i] | SEVERAL_WARPS) == several && loads[i] != own ? several : own;
    }
    return reinterpret_cast<const u8*>(address);
  }

  // A store of the bytes that are there already is no race.
  template <int SIZE>
  void write(int warp, u64 address, const u8* bytes) {
    check_place(address, SIZE);
    Page& page = make_page(address);
    Stamp* stores = page.stores + address % PAGE_BYTES;
    const Stamp* loads = page.loads + address % PAGE_BYTES;
    u8* memory = reinterpret_cast<u8*>(address);
    if (any_in_this_launch<SIZE>(stores) || any_in_this_launch<SIZE>(loads)) {
      for (int i = 0; i < SIZE; i++) {
        if (bytes[i] == memory[i]) continue;
        check_order(warp, stores[i]);
        check_order(warp, loads[i]);
      }
    }
    const Stamp own = stamp(warp);
    for (int i = 0; i < SIZE; i++) stores[i] = bytes[i] == memory[i] ? stores[i] : own;
    std::copy_n(bytes, SIZE, memory);
  }

  u32& atomic_word(int warp, u64 address, u32 flags) {
    check_place(address, 4);
    if (flags & ACQUIRE) acquired_[warp].join(released_[address]);
    if (const Page* page = find_page(address)) {  // Atomics race only with plain accesses.
      check_order(warp, page->stores[address % PAGE_BYTES]);
      check_order(warp, page->loads[address % PAGE_BYTES]);
    }
    if (flags & RELEASE) {
      // Other warps may still store in this epoch, so a release covers only the earlier ones.
      released_[address].join(visible_);
      released_[address].add(block_start_, launch_.warps == 1 ? epoch_ + 1 : epoch_);
    }
    return *reinterpret_cast<u32*>(address);
  }

 private:
  using Stamp = u32;  // an epoch, with a warp in the low bits. Zero is older than any launch.
  static constexpr u32 WARP_BITS = 5, SEVERAL_WARPS = 31, LAST_EPOCH = 1 << 26;
  static constexpr u64 PAGE_BYTES = 4096, MOST_PAGES = 16384;

  struct Page {
    Stamp stores[PAGE_BYTES], loads[PAGE_BYTES];
  };

  static Stamp stamp(int warp) { return epoch_ << WARP_BITS | warp; }

  template <int SIZE>
  bool any_in_this_launch(const Stamp* stamps) const {
    Stamp newest = 0;
    for (int i = 0; i < SIZE; i++) newest = std::max(newest, stamps[i]);
    return newest >> WARP_BITS >= launch_start_;
  }

  void check_order(int warp, Stamp earlier) const {
    u32 epoch = earlier >> WARP_BITS;
    if (epoch < launch_start_ || earlier == stamp(warp)) return;
    if (epoch == epoch_) throw Fault{"a race between warps in global memory"};
    if (epoch >= block_start_ || visible_.covers(epoch) || acquired_[warp].covers(epoch)) return;
    throw Fault{"a race between blocks"};
  }

  void check_place(u64 address, int size) {
    if (address % size) throw Fault{"a misaligned access"};
    auto holds = [=](const Range& range) { return range.start <= address && address + size <= range.end; };
    if (holds(last_range_)) return;
    const Range* end = launch_.ranges + launch_.range_count;
    const Range* found = std::find_if(launch_.ranges, end, holds);
    if (found == end) throw Fault{"an access out of bounds"};
    last_range_ = *found;
  }

  // Only pages that some launch has written are followed, which leaves out the weights.
  Page* find_page(u64 address) {
    if (address / PAGE_BYTES != last_page_number_) {
      last_page_number_ = address / PAGE_BYTES;
      auto found = pages_.find(last_page_number_);
      last_page_ = found == pages_.end() ? nullptr : found->second.get();
    }
    return last_page_;
  }

  Page& make_page(u64 address) {
    if (!find_page(address)) last_page_ = (pages_[address / PAGE_BYTES] = std::make_unique<Page>()).get();
    return *last_page_;
  }

  inline static std::unordered_map<u64, std::unique_ptr<Page>> pages_;
  inline static u32 epoch_ = 0;

  const Launch& launch_;
  u32 launch_start_, block_start_ = 0;
  VectorClock visible_;                            // to the whole block
  std::vector<VectorClock> acquired_;              // by each warp, since the last barrier
  std::unordered_map<u64, VectorClock> released_;  // by the address of the atomic
  Range last_range_ = {0, 0};
  u64 last_page_number_ = 0;
  Page* last_page_ = nullptr;
};

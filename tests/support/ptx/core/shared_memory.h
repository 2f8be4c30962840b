// A block's shared memory. Each byte remembers who has touched it since the last barrier.
#pragma once
#include <algorithm>
#include <cstring>
#include <vector>

#include "launch.h"

class SharedMemory {
 public:
  static constexpr int MOST_WARPS = 16;

  explicit SharedMemory(u32 size) : size_(size), data_(size), writer_(size, UNWRITTEN), readers_(size) {}

  void start_block() {
    if (is_used_) std::fill(writer_.begin(), writer_.end(), UNWRITTEN);
    is_used_ = false;
  }

  void pass_barrier() {
    if (touched_start_ >= touched_end_) return;
    u8* writers = writer_.data();
    for (size_t at = touched_start_, end = touched_end_; at < end; at++) {
      writers[at] = writers[at] <= MOST_WARPS ? SETTLED : writers[at];
    }
    std::fill(readers_.begin() + touched_start_, readers_.begin() + touched_end_, 0);
    touched_start_ = ~0u;
    touched_end_ = 0;
  }

  template <int SIZE>
  const u8* read(int warp, u32 address) {
    touch<SIZE>(address);
    if (!all_are<SIZE>(&writer_[address], SETTLED)) check_writers(warp, address, SIZE);
    u16* readers = &readers_[address];
    for (int i = 0; i < SIZE; i++) readers[i] |= 1 << warp;
    return &data_[address];
  }

  // Triton lets several warps store the same value, so only a store that changes a byte can be a race.
  template <int SIZE>
  void write(int warp, u32 address, const u8* bytes) {
    touch<SIZE>(address);
    if (!is_untouched<SIZE>(address) && memcmp(bytes, &data_[address], SIZE) != 0) {
      for (int i = 0; i < SIZE; i++) {
        if (bytes[i] == data_[address + i]) continue;
        if (writer_[address + i] == IN_FLIGHT) throw Fault{"a store over a copy that is still in flight"};
        if (another_touched(warp, address + i)) throw Fault{RACE};
      }
    }
    memcpy(&data_[address], bytes, SIZE);
    memset(&writer_[address], warp + 1, SIZE);
  }

  // `cp.async`: nobody may read the bytes until `finish_copy`.
  template <int SIZE>
  void start_copy(int warp, u32 address, const u8* bytes) {
    write<SIZE>(warp, address, bytes);
    memset(&writer_[address], IN_FLIGHT, SIZE);
  }

  void finish_copy(int warp, u32 address, int size) {
    extend_touched(address, size);
    for (int word = 0; word < size; word += 4) memset(&writer_[address + word], warp + 1, 4);
  }

 private:
  // A byte's writer is one of these, or else 1 more than the warp that has written it since the last barrier.
  static constexpr u8 SETTLED = 0, UNWRITTEN = 64, IN_FLIGHT = 128;
  static constexpr const char* RACE = "a race in shared memory";

  template <int SIZE>
  static bool all_are(const u8* bytes, u8 value) {
    u8 expected[SIZE];
    memset(expected, value, SIZE);
    return memcmp(bytes, expected, SIZE) == 0;
  }

  template <int SIZE>
  void touch(u32 address) {
    if (address % SIZE) throw Fault{"a misaligned access"};
    if (u64(address) + SIZE > size_) throw Fault{"an access out of bounds"};
    extend_touched(address, SIZE);
  }

  void extend_touched(u32 address, int size) {
    touched_start_ = std::min(touched_start_, address);
    touched_end_ = std::max(touched_end_, address + size);
    is_used_ = true;
  }

  static bool is_other_warp(u8 writer, int warp) { return writer >= 1 && writer <= MOST_WARPS && writer != warp + 1; }

  // A quick test for the usual case.
  template <int SIZE>
  bool is_untouched(u32 address) const {
    const u8* writers = &writer_[address];
    bool is_unread = all_are<2 * SIZE>(reinterpret_cast<const u8*>(&readers_[address]), 0);
    return is_unread && (all_are<SIZE>(writers, SETTLED) || all_are<SIZE>(writers, UNWRITTEN));
  }

  bool another_touched(int warp, u32 address) const {
    return is_other_warp(writer_[address], warp) || readers_[address] & ~(1 << warp);
  }

  void check_writers(int warp, u32 address, int size) const {
    for (int i = 0; i < size; i++) {
      u8 writer = writer_[address + i];
      if (writer == IN_FLIGHT) throw Fault{"a read of a copy that is still in flight"};
      if (writer == UNWRITTEN) throw Fault{"a read of unwritten shared memory"};
      if (is_other_warp(writer, warp)) throw Fault{RACE};
    }
  }

  u32 size_;
  std::vector<u8> data_;
  std::vector<u8> writer_;
  std::vector<u16> readers_;  // one bit for each warp
  u32 touched_start_ = ~0u, touched_end_ = 0;
  bool is_used_ = false;
};

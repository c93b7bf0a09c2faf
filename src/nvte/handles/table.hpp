// Records behind handles that can be checked.
//
// A handle is a slot's index, a tag for the kind of record, and the number of times that the slot has been
// used. Slots are reused but never freed, so any value at all can be looked up safely, and without a lock.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <mutex>

#include "core/fail.hpp"

namespace fuse8::nvte {

// `Record` supplies `kNoun`, for errors, and a `kTag` from 1 to 255. A table needs no code to construct or
// destroy it, so handles work in other libraries' static constructors and destructors.
template <class Record>
class HandleTable {
 public:
  [[nodiscard]] void* create() {
    Slot& slot = take_free_slot();
    slot.record = Record();
    slot.last_handle += kOneUse;
    slot.live_handle.store(slot.last_handle, std::memory_order_release);
    return reinterpret_cast<void*>(slot.last_handle);  // NOLINT(performance-no-int-to-ptr)
  }

  [[nodiscard]] Record& at(const void* handle) { return live_slot(handle).record; }

  void destroy(const void* handle) {
    Slot& slot = live_slot(handle);
    // Of two threads that destroy one handle, one is refused.
    auto expected = reinterpret_cast<std::uintptr_t>(handle);
    if (!slot.live_handle.compare_exchange_strong(expected, 0)) refuse(handle);
    const std::lock_guard<std::mutex> lock(mutex_);
    slot.next_free = free_;
    free_ = &slot;
  }

 private:
  static constexpr std::size_t kChunkSlots = 256;
  static constexpr std::size_t kChunks = 16384;
  static constexpr int kTagShift = 24;
  static constexpr std::uintptr_t kOneUse = std::uintptr_t{1} << 32;

  struct Slot {
    std::atomic<std::uintptr_t> live_handle{0};
    std::uintptr_t last_handle = 0;
    Slot* next_free = nullptr;
    Record record{};
  };
  using Chunk = std::array<Slot, kChunkSlots>;

  [[noreturn]] static void refuse(const void* handle) {
    if (handle == nullptr) fail("the handle is null; a {} is needed", Record::kNoun);
    fail("handle {} is not a live {}: it was destroyed, or this library did not create it", handle,
         Record::kNoun);
  }

  Slot& live_slot(const void* handle) {
    const auto value = reinterpret_cast<std::uintptr_t>(handle);
    Chunk* chunk = chunks_[value / kChunkSlots % kChunks].load(std::memory_order_acquire);
    if (handle == nullptr || chunk == nullptr) refuse(handle);
    Slot& slot = (*chunk)[value % kChunkSlots];
    if (slot.live_handle.load(std::memory_order_acquire) != value) refuse(handle);
    return slot;
  }

  Slot& take_free_slot() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (free_ == nullptr) grow();
    Slot& slot = *free_;
    free_ = slot.next_free;
    return slot;
  }

  void grow() {
    if (chunk_count_ == kChunks) {
      fail<Error>("{} {} handles are live, which is the limit; destroy those that are done with",
                  kChunks * kChunkSlots, Record::kNoun);
    }
    auto* chunk = new Chunk();
    for (std::size_t k = 0; k < kChunkSlots; ++k) {
      Slot& slot = (*chunk)[k];
      slot.last_handle = (Record::kTag << kTagShift) + chunk_count_ * kChunkSlots + k;
      slot.next_free = free_;
      free_ = &slot;
    }
    chunks_[chunk_count_++].store(chunk, std::memory_order_release);
  }

  std::array<std::atomic<Chunk*>, kChunks> chunks_{};
  std::mutex mutex_;  // Guards the two below, and `next_free`.
  Slot* free_ = nullptr;
  std::size_t chunk_count_ = 0;
};

}  // namespace fuse8::nvte

// The one walk over tiles: which of them a block takes, and which it prefetches.
#pragma once

#include <concepts>

#include "cuda/device/prefetch.cuh"

namespace fuse8::cuda {

// `locate(index)` gives a tile, or a tile with the tensor that it belongs to.
template <std::invocable<std::uint32_t> Locate>
class TileScheduler {
 public:
  __device__ __forceinline__ TileScheduler(std::uint32_t count, const Locate& locate)
      : count_(count), locate_(locate) {}

  // Calls `body(tile)` until it returns false: once, unless the grid has fewer blocks than there are tiles.
  // Where `locate` is too slow to be called twice, a block prefetches only its own tile, whatever the plan.
  template <bool kLocatesTwice = true, class Fetch, class Body>
  __device__ __forceinline__ void in_block_order(const Prefetch& plan, Fetch&& prefetch, Body&& body) const {
    for_each_item(count_, [&](std::uint32_t index) {
      if constexpr (kLocatesTwice) {
        prefetch_as_planned(plan, index, [&](std::uint32_t later) { prefetch(locate_(later)); });
        return body(locate_(index));
      } else {
        const auto own = locate_(index);
        prefetch_as_planned(plan, index, [&](std::uint32_t /*later*/) { prefetch(own); });
        return body(own);
      }
    });
  }

  // For blocks that wait for each other's results. Each draws tickets from `counter`, which starts at all
  // ones, and ticket n has tile n - `lead`, if there is one.
  //
  // `look_ahead(ticket)` starts the work that other blocks wait for. `body(tile, has_tile, next)` finishes
  // it, and must call `next.share()` before a barrier, and `next.begin()` after that barrier.
  template <class LookAhead, class Body>
  __device__ __forceinline__ void in_ticket_order(std::uint32_t* counter, std::uint32_t lead,
                                                  LookAhead&& look_ahead, Body&& body) const {
    NextTicket<LookAhead> next{look_ahead};
    next.draw(counter);
    next.share();
    __syncthreads();
    next.begin();
#pragma unroll 1
    while (next.ticket < count_ + lead) {
      // It is larger than any that this block can wait for, so holding it delays no one for ever.
      next.draw(counter);
      const bool has_tile = next.ticket >= lead;
      body(locate_(has_tile ? next.ticket - lead : 0), has_tile, next);
    }
  }

 private:
  template <class LookAhead>
  struct NextTicket {
    LookAhead& look_ahead;
    std::uint32_t ticket = 0;
    std::uint32_t drawn = 0;  // It stays as it comes, since any use would wait for it.
    int parity = 0;           // Two places in turn, so that one barrier for each ticket is enough.

    static __device__ __forceinline__ bool draws() { return threadIdx.x == kTileThreads - 1; }
    __device__ __forceinline__ std::uint32_t& place() const {
      __shared__ std::uint32_t places[2];
      return places[parity];
    }
    __device__ __forceinline__ void draw(std::uint32_t* counter) {
      drawn = draws() ? atomicInc(counter, ~0U) : 0;
    }
    __device__ __forceinline__ void share() const {
      if (draws()) place() = drawn;
    }
    __device__ __forceinline__ void begin() {
      ticket = warp_uniform(place() + 1);
      parity ^= 1;
      look_ahead(ticket);
    }
  };

  std::uint32_t count_;
  const Locate& locate_;
};

}  // namespace fuse8::cuda

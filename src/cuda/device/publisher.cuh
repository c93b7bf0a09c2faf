// The first part of a lookahead item: the statistics of some whole rows, for other blocks to read.
//
// The rows' segments are numbered row by row, and groups of lanes take them in rounds of `slots`. One
// round is enough except for the widest rows.
#pragma once

#include "cuda/device/row_stats.cuh"
#include "cuda/device/staged_run.cuh"
#include "cuda/device/tile.cuh"

namespace fuse8::cuda {

// `kLanes` and `kVectors` are the geometry's, or 0 to leave them to run time.
template <VectorAccess Access, int kLanes, int kVectors>
class Publisher {
  static constexpr bool kWide = kLanes == 32;
  static constexpr bool kUnrolled = kVectors > 0;
  static constexpr int kRoom = kUnrolled ? kVectors : kMostVectors;
  using Run = StagedRun<Access, kLanes, kRoom>;

 public:
  __device__ __forceinline__ explicit Publisher(const NormTilesParams& params)
      : params_(params), in_(params.stats), warp_(warp_uniform(static_cast<int>(thread_x() / 32))) {}

  // Each row of tiles spreads its rows evenly over its items.
  __device__ __forceinline__ void take(std::uint32_t item) {
    const TileGrid& grid = params_.tiles.grid;
    const std::uint32_t panel = item / grid.across;
    const std::uint32_t position = item - panel * grid.across.value;
    const std::uint32_t begin = position * grid.step / grid.across;
    first_ = std::int64_t{panel} * grid.step + begin;
    rows_ = static_cast<int>((position + 1) * grid.step / grid.across - begin);
    if (panel + 1 >= grid.down)
      rows_ = panel < grid.down ? max(min(rows_, static_cast<int>(in_.rows - first_)), 0) : 0;
    total_ = rows_ * static_cast<int>(segments().value);
  }

  // Asks L2 for the segments from `first` on. A warp takes a segment at a time, and a lane one sector.
  __device__ __forceinline__ void prefetch(int first = 0) const {
    const int size = element_size<Access>(in_.dtype);
    const int bytes = in_.geometry.segment_cols() * size;
#pragma unroll 1
    for (std::uint32_t index = first + warp_; index < total_; index += kTileWarps) {
      const std::uint32_t row = index / segments();
      const int begin = (index - row * segments().value) * bytes;
      const int end = min(begin + bytes, in_.cols * size);
#pragma unroll 1
      for (int at = begin + thread_x() % 32 * 32; at < end; at += 1024) {
        prefetch_l2(in_.x.data + (first_ + row) * in_.x.pitch + at);
        prefetch_l2(in_.residual.data + (first_ + row) * in_.residual.pitch + at, has_residual());
      }
    }
  }

  // Starts the first round's copies.
  __device__ __forceinline__ void fetch() const {
    fetch_round(0);
    if (total_ > params_.slots) prefetch(params_.slots);
  }

  // After `fetch`. Each round has a barrier, and calls `before_barrier` ahead of it. `parity` starts at 0,
  // and changes with each round.
  template <class Before>
  __device__ __forceinline__ void run(int& parity, Before&& before_barrier) const {
    __shared__ Moments shared[2][kMostSlots];
    const int round = params_.slots;
    Merging merging;
#pragma unroll 1
    for (int base = 0;; base += round) {
      Moments* const posted = shared[parity];
      measure_round(base, posted);
      parity ^= 1;
      const bool last = base + round >= total_;
      if (!last) fetch_round(base + round);
      before_barrier();
      __syncthreads();
      if (segments().value > 1) {
        if (2 * warp_ < rows_) merge_round(base, round, posted, merging);
      } else if (static_cast<int>(thread_x()) < min(round, total_ - base)) {
        publish(base + thread_x(), posted[thread_x()]);
      }
      if (last) return;
    }
  }

 private:
  // What a half-warp has of the row that it merges. Half-warp h takes row h.
  struct Merging {
    float pivot = 0.0F;
    Merger merger;
  };

  __device__ __forceinline__ bool has_residual() const { return in_.residual.data != nullptr; }

  __device__ __forceinline__ const Divisor& segments() const { return in_.geometry.segments; }

  __device__ __forceinline__ Run staged_run() const {
    return {kUnrolled ? kVectors : in_.geometry.vectors, kWide ? 32 : pinned(in_.geometry.lanes), thread_x()};
  }

  // A segment of a row, and its place in shared memory.
  struct Part {
    int n;  // In the round.
    std::int64_t row;
    int segment;
    int col;
    bool wanted;
    char* slot;
    char* residual_slot;
  };

  // Calls `visit(part)` while the warp has any.
  template <class Visit>
  __device__ __forceinline__ void each_part(const Run& run, int base, Visit&& visit) const {
    const int cols = run.cols();
    const int bytes = staged_bytes(cols, element_size<Access>(in_.dtype), Access::kAligned);
    const int lane_bits = kWide ? 5 : __popc(run.lanes() - 1);
    const int end = min(params_.slots, total_ - base);
#pragma unroll 1
    for (int first = warp_ << (5 - lane_bits); first < end; first += kTileThreads >> lane_bits) {
      const int n = kWide ? first : first + static_cast<int>(thread_x() % 32 >> lane_bits);
      const std::uint32_t index = base + n;
      constexpr bool kSegmented = kWide || !kUnrolled;
      const std::uint32_t row = kSegmented ? index / segments() : index;
      const int segment = kSegmented ? static_cast<int>(index - row * segments().value) : 0;
      char* const slot = dynamic_shared() + params_.first_slot + n * (has_residual() ? 2 * bytes : bytes);
      visit(Part{n, first_ + row, segment, segment * cols, kWide || n < end, slot, slot + bytes});
    }
  }

  __device__ __forceinline__ const char* start(const Part& part, const In& matrix) const {
    return matrix.data + part.row * matrix.pitch + std::int64_t{part.col} * element_size<Access>(in_.dtype);
  }

  __device__ __forceinline__ void fetch_round(int base) const {
    __syncwarp();
    const Run run = staged_run();
    each_part(run, base, [&](const Part& part) {
      const int count = part.wanted ? in_.cols - part.col : 0;
      const auto fetch_from = [&](const In& matrix, char* slot, CachePolicy policy) {
        run.fetch(slot, in_.dtype, start(part, matrix), count, matrix.end, policy);
      };
      // A policy that is no constant costs three instructions for each copy.
      in_.streams ? fetch_from(in_.x, part.slot, streaming())
                  : fetch_from(in_.x, part.slot, cache_policy(true));
      if (has_residual()) fetch_from(in_.residual, part.residual_slot, streaming());
    });
    commit_copies();
  }

  __device__ __forceinline__ void measure_round(int base, Moments* posted) const {
    const Run run = staged_run();
    wait_for_copies();
    __syncwarp();
    each_part(run, base, [&](const Part& part) {
      Piece<Access, kLanes, kRoom> piece;
      piece.locate(in_, part.row, part.segment, part.wanted);
      const auto x = [&](int v) { return run.read(part.slot, in_.dtype, start(part, in_.x), v); };
      const auto plus_residual = [&](int v, const auto& raw) {
        return piece.add(in_, v, raw, run.read(part.residual_slot, in_.dtype, start(part, in_.residual), v));
      };
      const auto post = [&](auto&& raw) {
        visit_centered(in_, [&](auto centered) {
          const Moments moments = piece.template moments<decltype(centered)::value, kUnrolled>(
              [&](int v) { return Access::decode(in_.dtype, raw(v)); }, run.vectors);
          if (run.lane() == 0) posted[part.n] = moments;
        });
      };
      if constexpr (kUnrolled) {
        typename Access::Raw held[kVectors];
#pragma unroll
        for (int v = 0; v < kVectors; ++v) held[v] = x(v);
        if (has_residual()) {
#pragma unroll
          for (int v = 0; v < kVectors; ++v) held[v] = plus_residual(v, held[v]);
        }
        post([&](int v) { return held[v]; });
      } else {
        post([&](int v) { return has_residual() ? plus_residual(v, x(v)) : x(v); });
      }
    });
  }

  // An item has at most 15 rows of several segments, so there is a half-warp for each.
  __device__ __forceinline__ void merge_round(int base, int round, const Moments* posted,
                                              Merging& own) const {
    const int segments = static_cast<int>(in_.geometry.segments.value);
    const int lane = thread_x() % Merger::kLanes;
    const int row = thread_x() / Merger::kLanes;
    const int first = row * segments - base;  // Counted from the round's start.
    const bool touched = row < rows_ && first < round && first + segments > 0;
    if (touched && first >= 0) own.pivot = posted[first].pivot;
    const int end = touched ? min(round, first + segments) : 0;
#pragma unroll 1
    for (int at = first >= 0 ? first + lane : (first + lane) & (Merger::kLanes - 1); at < end;
         at += Merger::kLanes) {
      own.merger.add(own.pivot, posted[at]);
    }
    const Moments merged = own.merger.total(own.pivot);
    if (touched && first + segments <= round && lane == 0) publish(row, merged);
  }

  __device__ __forceinline__ void publish(int row, const Moments& moments) const {
    const RowStats stats = row_stats(in_, moments);
    if (has_residual()) fence_device();  // Whoever sees the statistics goes on to read the sum.
    store_relaxed(params_.published + first_ + row,
                  std::uint64_t{__float_as_uint(stats.rsigma)} << 32 | __float_as_uint(stats.mu));
    store_stats(in_, first_ + row, stats);
  }

  const NormTilesParams& params_;
  const StatsParams& in_;
  int warp_;
  std::int64_t first_;
  int rows_;
  int total_;  // Of segments.
};

}  // namespace fuse8::cuda

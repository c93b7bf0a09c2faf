// The first part of a lookahead item: the statistics of some whole rows, for other blocks to read.
//
// The rows' segments are numbered row by row, and groups of lanes take them in rounds of `slots` each. One
// round is enough except for the widest rows.
#pragma once

#include "cuda/device/row_stats.cuh"
#include "cuda/device/staged_run.cuh"
#include "cuda/device/tile.cuh"

namespace fuse8::cuda {

template <VectorAccess Access>
class Publisher {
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
    total_ = rows_ * static_cast<int>(in_.segments.value);
  }

  // Asks L2 for the segments from `first` on. A warp takes a segment at a time, and a lane one sector.
  __device__ __forceinline__ void prefetch(int first = 0) const {
    const int size = element_size<Access>(in_.dtype);
#pragma unroll 1
    for (std::uint32_t index = first + warp_; index < total_; index += kTileWarps) {
      const std::uint32_t row = index / in_.segments;
      const int offset = (index - row * in_.segments.value) * Segment::kCols * size + thread_x() % 32 * 32;
      for (int part = offset; part < offset + 1024 * size; part += 1024) {
        prefetch_l2(in_.x.data + (first_ + row) * in_.x.pitch + part, part < in_.cols * size);
        prefetch_l2(in_.residual.data + (first_ + row) * in_.residual.pitch + part,
                    has_residual() && part < in_.cols * size);
      }
    }
  }

  // Starts the first round's copies.
  __device__ __forceinline__ void fetch() const {
    fetch_round(0);
    if (in_.cols > ShortRow::kCols && total_ > round_size<Segment>()) prefetch(round_size<Segment>());
  }

  // After `fetch`. Each round has a barrier, and calls `before_barrier` ahead of it. `parity` starts at 0,
  // and changes with each round.
  template <class Before>
  __device__ __forceinline__ void run(int& parity, Before&& before_barrier) const {
    __shared__ Moments shared[2][kMostSlots * kTileThreads / ShortRow::kLanes];

    const bool wide = in_.cols > ShortRow::kCols;
    const int round = wide ? round_size<Segment>() : round_size<ShortRow>();
    Merging merging;
#pragma unroll 1
    for (int base = 0;; base += round) {
      Moments* const posted = shared[parity];
      if (!wide) {
        measure_round<ShortRow>(base, posted);
      } else if (Access::kAligned && in_.cols <= ShortSegment::kCols) {
        measure_round<ShortSegment>(base, posted);
      } else {
        measure_round<Segment>(base, posted);
      }
      parity ^= 1;
      const bool last = base + round >= total_;
      if (!last) fetch_round(base + round);
      before_barrier();
      __syncthreads();
      if (in_.segments.value > 1) {
        if (2 * warp_ < rows_) merge_round(base, round, posted, merging);
      } else if (static_cast<int>(thread_x()) < min(round, total_ - base)) {
        publish(base + thread_x(), posted[thread_x()]);
      }
      if (last) return;
    }
  }

 private:
  template <class Shape>
  using Run = StagedRun<Access, Shape::kLanes, Shape::kVectors>;

  // What a half-warp has of the row that it merges. Half-warp h takes row h.
  struct Merging {
    float pivot = 0.0F;
    Merger merger;
  };

  __device__ __forceinline__ bool has_residual() const { return in_.residual.data != nullptr; }

  template <class Shape>
  __device__ __forceinline__ int round_size() const {
    return kTileThreads / Shape::kLanes * params_.slots;
  }

  // A segment of a row, and its place in shared memory.
  struct Part {
    int n;  // In the round.
    std::int64_t row;
    int segment;
    bool wanted;
    char* slot;
    char* residual_slot;
  };

  // Calls `visit(part)` while the warp has any.
  template <class Shape, class Visit>
  __device__ __forceinline__ void each_part(int base, Visit&& visit) const {
    constexpr bool kWide = Shape::kLanes == 32;
    const int bytes = staged_bytes(kWide ? Segment::kCols : ShortRow::kCols, element_size<Access>(in_.dtype),
                                   Access::kAligned);
    const int end = min(round_size<Shape>(), total_ - base);
#pragma unroll 1
    for (int first = kWide ? warp_ : 2 * warp_; first < end; first += kTileThreads / Shape::kLanes) {
      const int n = kWide ? first : first + static_cast<int>(thread_x() % 32 / 16);
      const std::uint32_t index = base + n;
      const std::uint32_t row = kWide ? index / in_.segments : index;
      char* const slot = dynamic_shared() + params_.first_slot + n * (has_residual() ? 2 * bytes : bytes);
      visit(Part{n, first_ + row, kWide ? static_cast<int>(index - row * in_.segments.value) : 0,
                 kWide || n < end, slot, slot + bytes});
    }
  }

  __device__ __forceinline__ const char* start(const Part& part, const In& matrix) const {
    return matrix.data + part.row * matrix.pitch +
           std::int64_t{part.segment} * Segment::kCols * element_size<Access>(in_.dtype);
  }

  __device__ __forceinline__ void fetch_round(int base) const {
    const auto fetch_as = [&]<class Shape>(Shape) {
      each_part<Shape>(base, [&](const Part& part) {
        const int count = part.wanted ? in_.cols - part.segment * Segment::kCols : 0;
        const auto fetch_from = [&](const In& matrix, char* slot, CachePolicy policy) {
          Run<Shape>::fetch(slot, in_.dtype, start(part, matrix), count, matrix.end, policy);
        };
        // The tiles read x again, unless they read the sum.
        if (!has_residual()) return fetch_from(in_.x, part.slot, cache_policy(true));
        fetch_from(in_.x, part.slot, streaming());
        fetch_from(in_.residual, part.residual_slot, streaming());
      });
    };
    __syncwarp();
    in_.cols > ShortRow::kCols ? fetch_as(Segment{}) : fetch_as(ShortRow{});
    commit_copies();
  }

  template <class Shape>
  __device__ __forceinline__ void measure_round(int base, Moments* posted) const {
    wait_for_copies();
    __syncwarp();
    each_part<Shape>(base, [&](const Part& part) {
      Piece<Access, Shape> piece;
      piece.locate(in_, part.row, part.segment, part.wanted);
      const auto read = [&](Piece<Access, Shape>& into, const char* slot, const In& matrix) {
#pragma unroll
        for (int v = 0; v < Shape::kVectors; ++v)
          into.raw[v] = Run<Shape>::read(slot, in_.dtype, start(part, matrix), v);
      };
      read(piece, part.slot, in_.x);
      if (has_residual()) {
        Piece<Access, Shape> other = piece;
        read(other, part.residual_slot, in_.residual);
        piece.add(in_, other, cache_policy(true));
      }
      visit_centered(in_, [&](auto centered) {
        Vec values[Shape::kVectors];
        piece.decode(in_, values);
        const Moments moments = piece.template moments<decltype(centered)::value>(values);
        if (Run<Shape>::lane() == 0) posted[part.n] = moments;
      });
    });
  }

  // An item has at most 15 rows of several segments, so there is a half-warp for each.
  __device__ __forceinline__ void merge_round(int base, int round, const Moments* posted,
                                              Merging& own) const {
    const int segments = static_cast<int>(in_.segments.value);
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

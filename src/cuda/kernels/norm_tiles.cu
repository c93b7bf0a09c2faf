// Norm forward with a transposed or block-scaled output, in one launch: the lookahead kernel.
//
// Those outputs need 128 rows at once and the statistics need whole rows, and 128 whole rows fit no SM.
// So each work item has two parts:
//   1. the statistics of a tile's worth of whole rows, a few MB ahead, which also brings them into L2;
//   2. one tile through the tile engine, read from L2, with statistics that earlier items have published.
//
// Bytes     x comes from memory once and from L2 once.
// Progress  Items are taken from a ticket counter, and publish before they wait. So a block waits only
//           for blocks that are already running, however little of the card it has.
#include "cuda/device/row_stats.cuh"
#include "cuda/device/tile_engine.cuh"

namespace fuse8::cuda {
namespace {

// The rows whose statistics one item takes: each row of tiles spreads its rows evenly over its items.
struct RowRange {
  std::int64_t first;
  int count;

  __device__ __forceinline__ RowRange(const NormTilesParams& params, std::uint32_t item) {
    const Divisor& across = params.tiles.grid.across;
    const std::uint32_t panel = item / across;
    const std::uint32_t position = item - panel * across.value;
    const std::uint32_t begin = position * kTile / across;
    first = std::int64_t{panel} * kTile + begin;
    count = static_cast<int>(min(std::int64_t{(position + 1) * kTile / across - begin},
                                 max(params.stats.rows - first, std::int64_t{0})));
  }

  // A warp takes a segment at a time, and a lane one sector.
  template <class Access>
  __device__ __forceinline__ void prefetch(const StatsParams& in) const {
    const int size = element_size<Access>(in.dtype);
#pragma unroll 1
    for (std::uint32_t index = threadIdx.x / 32; index < count * in.segments.value; index += kTileWarps) {
      const std::uint32_t row = index / in.segments;
      const int offset = (index - row * in.segments.value) * Segment::kCols * size + threadIdx.x % 32 * 32;
      const char* at = in.x.data + (first + row) * in.x.pitch + offset;
      for (int part = 0; part < size; ++part)
        prefetch_l2(at + 1024 * part, offset + 1024 * part < in.cols * size);
    }
  }
};

template <class Access>
class Publisher {
  static constexpr int kVectorsInFlight = 32 / Access::kRegisters;

 public:
  __device__ __forceinline__ Publisher(const NormTilesParams& params, RowRange rows)
      : params_(params), in_(params.stats), rows_(rows) {}

  __device__ __forceinline__ void run() const {
    if (in_.cols > ShortRow::kCols) {
      in_segments();
    } else if (in_.cols > TinyRow::kCols) {
      whole<ShortRow>();
    } else {
      whole<TinyRow>();
    }
  }

 private:
  // Leaves each piece's moments in `moments`.
  template <class Shape, int N>
  __device__ __forceinline__ void measure(Piece<Access, Shape> (&pieces)[N], Moments (&moments)[N]) const {
    load_pieces(in_, pieces, true);
    visit_centered(in_, [&](auto centered) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        Vec x[Shape::kVectors];
        pieces[n].decode(in_, x);
        moments[n] = pieces[n].template moments<decltype(centered)::value>(x);
      }
    });
  }

  __device__ __forceinline__ void publish(int row, const Moments& moments) const {
    const RowStats stats = row_stats(in_, moments);
    if (in_.sum.data != nullptr) fence_device();  // Whoever sees the statistics goes on to read the sum.
    store_relaxed(params_.published + rows_.first + row,
                  std::uint64_t{__float_as_uint(stats.rsigma)} << 32 | __float_as_uint(stats.mu));
    store_stats(in_, rows_.first + row, stats);
  }

  // Half a warp has several whole rows, and its lane n publishes the n-th.
  template <class Shape>
  __device__ __forceinline__ void whole() const {
    constexpr int kPieces = kVectorsInFlight / Shape::kVectors;
    constexpr int kGroups = kTileThreads / Shape::kLanes;
    const int lane = threadIdx.x % Shape::kLanes;
#pragma unroll 1
    for (int base = 0; base < rows_.count; base += kGroups * kPieces) {
      const int row = base + threadIdx.x / Shape::kLanes;
      Piece<Access, Shape> pieces[kPieces];
      Moments moments[kPieces];
#pragma unroll
      for (int n = 0; n < kPieces; ++n)
        pieces[n].locate(in_, rows_.first + row + n * kGroups, 0, row + n * kGroups < rows_.count);
      measure(pieces, moments);
#pragma unroll
      for (int n = 1; n < kPieces; ++n) moments[0] = lane == n ? moments[n] : moments[0];
      __syncwarp();
      if (lane < kPieces && row + lane * kGroups < rows_.count) publish(row + lane * kGroups, moments[0]);
    }
  }

  // The item's segments are numbered row by row, and the warps take them in rounds. After each round,
  // half-warp h merges what has come in for the h-th row that the round touched.
  __device__ __forceinline__ void in_segments() const {
    constexpr int kPieces = kVectorsInFlight / Segment::kVectors;
    constexpr int kRound = kTileWarps * kPieces;
    constexpr int kHalves = kTileThreads / Merger::kLanes;
    __shared__ Moments shared[2][kRound];
    const int segments = static_cast<int>(in_.segments.value);
    const int total = rows_.count * segments;
    const int warp = threadIdx.x / 32;
    const int lane = threadIdx.x % Merger::kLanes;
    int own_row = threadIdx.x / Merger::kLanes;
    Merger merger;
    float pivot = 0.0F;
#pragma unroll 1
    for (int base = 0; base < total; base += kRound) {
      Moments* const posted = shared[base / kRound % 2];
      if (base + warp * kPieces < total) {
        Piece<Access, Segment> pieces[kPieces];
        Moments moments[kPieces];
#pragma unroll
        for (int n = 0; n < kPieces; ++n) {
          const std::uint32_t index = base + warp * kPieces + n;
          const std::uint32_t row = index / in_.segments;
          pieces[n].locate(in_, rows_.first + row, index - row * segments, index < total);
        }
        measure(pieces, moments);
#pragma unroll
        for (int n = 0; n < kPieces; ++n) {
          if (threadIdx.x % 32 == 0) posted[warp * kPieces + n] = moments[n];
        }
      }
      __syncthreads();

      // Where this half-warp's row starts and ends, counted from the round's start.
      const int start = own_row * segments - base;
      const bool touched = own_row < rows_.count && start < kRound;
      if (!__any_sync(kAllLanes, touched)) continue;
      if (touched && start >= 0) pivot = posted[start].pivot;
      const int at = start >= 0 ? start + lane : (start + lane) & (Merger::kLanes - 1);
      if (touched && at < kRound && at < start + segments) merger.add(pivot, posted[at]);
      const Moments merged = merger.total(pivot);
      if (touched && start + segments <= kRound) {
        if (lane == 0) publish(own_row, merged);
        merger = {};
        own_row += kHalves;
      }
    }
  }

  const NormTilesParams& params_;
  const StatsParams& in_;
  RowRange rows_;
};

template <class Access, SinkKind kSink>
__global__ void __launch_bounds__(kTileThreads, kLookaheadBlocks)
    norm_tiles(const __grid_constant__ NormTilesParams params) {
  using Source = TileSource<Normalized, Access>;
  const TileParams& tiles = params.tiles;
  const std::uint32_t items = tile_count(tiles.grid) + params.lead;
  const bool has_residual = params.stats.sum.data != nullptr;
  admit_successor();
  // The first tickets go to the first blocks, give or take.
  if (blockIdx.x < tiles.start.early_blocks) RowRange(params, blockIdx.x).prefetch<Access>(params.stats);
  if (!await_predecessor(tiles.start.noop)) return;

  __shared__ std::uint32_t tickets[2];
  if (threadIdx.x == 0) tickets[0] = atomicAdd(params.ticket, 1) + 1;
#pragma unroll 1
  for (int turn = 0;; turn ^= 1) {
    __syncthreads();
    const std::uint32_t item = tickets[turn];
    if (item >= items) return;
    const bool has_tile = item >= params.lead;
    Tile tile = tile_at(tiles.grid, has_tile ? item - params.lead : 0, tiles.target.rows, tiles.target.cols);
    Source source(tiles.source, tiles.target, tile);
    TileEngine<Source, kSink> engine(source, tile, tiles.format, tiles.target);
    const bool loads_early = has_tile && !has_residual;
    if (loads_early) engine.load(0);

    Publisher<Access>(params, RowRange(params, item)).run();
    if (has_tile) source.peek();
    if (params.ahead > 0) RowRange(params, item + params.ahead).prefetch<Access>(params.stats);
    // The next ticket is larger than any that this block can wait for, so holding it delays no one for ever.

    std::uint32_t next = 0;
    if (threadIdx.x == 0) next = atomicAdd(params.ticket, 1) + 1;

    if (has_tile) {
      if (has_residual) {
        source.await();
        fence_device();
        __syncwarp();
      }
      if (!loads_early) engine.load(0);
      engine.finish(NoSums{});
    }
    if (threadIdx.x == 0) tickets[turn ^ 1] = next;
  }
}

}  // namespace

Kernel<NormTilesParams> norm_tiles_kernel(Variant variant) {
  return visit_access(variant, [&]<class Access>(Access) {
    return visit_sink(variant.sink,
                      [](auto sink) { return handle(norm_tiles<Access, decltype(sink)::value>); });
  });
}

}  // namespace fuse8::cuda
